"""Conversations in; rendered text and the character spans that are training targets out.

`messages` reads any format into one. `dialect` writes that as a template wants it, `spans` finds
where each turn lands and which characters are targets, and `template` deals with what did not land.
"""

from h5store.preprocess.chat.extras import Extras, read_extras
from h5store.preprocess.chat.messages import is_turn, normalize, with_system
from h5store.preprocess.chat.template import PLAIN_TEMPLATE, Template
from h5store.preprocess.chat.turns import without_annotations

__all__ = [
    "PLAIN_TEMPLATE",
    "Extras",
    "Template",
    "is_turn",
    "normalize",
    "read_extras",
    "with_system",
    "without_annotations",
]
