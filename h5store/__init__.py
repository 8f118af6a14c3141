"""Sample-format HDF5 stores. `h5store.preprocess` makes them and `h5store.loaders` reads them."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# Python started in a checkout finds this folder first, which lacks the two packages above.
__path__ = pkgutil.extend_path(__path__, __name__)

from h5store.errors import DataError, Error, StateError, StoreError, UsageError

if TYPE_CHECKING:
    from h5store.inspection.report import write_report
    from h5store.inspection.tracing import trace
    from h5store.interop.token_files.exporting import export_tokens
    from h5store.opening import open
    from h5store.shards.writer import Writer
    from h5store.source import Store

__all__ = [
    "DataError",
    "Error",
    "StateError",
    "Store",
    "StoreError",
    "UsageError",
    "Writer",
    "export_tokens",
    "open",
    "trace",
    "write_report",
]

# Imported at their first use, so that the command starts at once.
_MODULE_OF = {
    "Store": "h5store.source",
    "Writer": "h5store.shards.writer",
    "export_tokens": "h5store.interop.token_files.exporting",
    "open": "h5store.opening",
    "trace": "h5store.inspection.tracing",
    "write_report": "h5store.inspection.report",
}

if not TYPE_CHECKING:  # else a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
