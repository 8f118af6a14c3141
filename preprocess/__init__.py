"""From files and data sets to a store: records, documents, rows, shards. No torch."""

from h5store.preprocess.api import import_tokens, prepare
from h5store.preprocess.settings import Settings

__all__ = ["Settings", "import_tokens", "prepare"]
