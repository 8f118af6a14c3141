"""Cerebras Model Zoo's shards, in both directions. `h5store.open` reads them in place."""

from h5store.interop.modelzoo.converting import export_store, import_store

__all__ = ["export_store", "import_store"]
