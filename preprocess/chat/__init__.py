"""Conversations in; rendered text and the character spans that are training targets out."""

from h5store.preprocess.chat.extras import Extras, normalize_tools
from h5store.preprocess.chat.messages import normalize, with_system
from h5store.preprocess.chat.renderer import Rendered
from h5store.preprocess.chat.template import PLAIN_TEMPLATE, Template
from h5store.preprocess.chat.turn_formats import is_turn
from h5store.preprocess.chat.values import without_annotations

__all__ = [
    "PLAIN_TEMPLATE",
    "Extras",
    "Rendered",
    "Template",
    "is_turn",
    "normalize",
    "normalize_tools",
    "with_system",
    "without_annotations",
]
