"""`import_tokens`: other programs' token files into a store of documents."""

import os
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from h5store.errors import UsageError
from h5store.interop.token_files.finding import open_token_files
from h5store.io.folder import Location
from h5store.preprocess.api import prepare
from h5store.stores.tokenizer import NamedTokenizer


def import_tokens(
    paths: Location | Sequence[Location],
    out: Location,
    *,
    tokenizer: Location | None = None,
    dtype: DTypeLike | None = None,
    eos_id: int | None = None,
    **options: Any,
) -> Any:
    """Copy Megatron's, datatrove's or flat token files into a store at `out`, and return it.

    `paths` are files, folders or globs. A file with no header or index needs the `dtype` of its
    ids. A file with no index is cut at each `eos_id`, by default the tokenizer's; with -1, it is
    one document. Every id is checked against `tokenizer`, which the store then keeps. The other
    keywords are those that `prepare` takes for a store, such as `workers`, `part` and `compress`.
    """
    given: list[Any] = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise UsageError(f"Token files are named by a path or a list of paths, not {paths!r:.60}.")
    named = None if tokenizer is None else NamedTokenizer(tokenizer)
    stores = open_token_files([os.fspath(path) for path in given], named, dtype, eos_id)
    return prepare(stores, out, **options)
