"""Conversations in; rendered text and the character spans that are training targets out."""

from h5store.preprocess.chat.messages import normalize, normalize_tools
from h5store.preprocess.chat.template import PLAIN_TEMPLATE, Rendered, Template

__all__ = ["PLAIN_TEMPLATE", "Rendered", "Template", "normalize", "normalize_tools"]
