"""Choose between h5store's two formats."""

from h5store.format.manifest import Manifest
from h5store.shards.document_writer import DocumentWriter
from h5store.shards.documents import DocumentStore
from h5store.shards.output import ShardWriter
from h5store.shards.rows import RowStore, RowWriter
from h5store.shards.store import HDF5Store
from h5store.storage.cache import Cache
from h5store.storage.folder import Folder

WRITERS: dict[str, type[ShardWriter]] = {"rows": RowWriter, "documents": DocumentWriter}  # by unit


def open_hdf5(folder: Folder, manifest: Manifest, cache: Cache | None = None) -> HDF5Store:
    """Return the store that a manifest describes."""
    kind = DocumentStore if manifest.unit == "documents" else RowStore
    return kind(folder, manifest, cache)
