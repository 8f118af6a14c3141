"""One self-contained page about a store, to look at before training on it."""

import os
from collections.abc import Callable, Sequence

from h5store.errors import UsageError
from h5store.inspection.report.sections import report
from h5store.io.folder import Location, replace_file
from h5store.opening import open_store
from h5store.source import Store
from h5store.urls import is_url
from h5store.validation import integer


def write_report(
    store: Location | Store | Sequence[Location | Store],
    out: Location,
    *,
    rows: int = 12,
    image_dir: Location | None = None,
    decode: Callable[[Sequence[int]], str] | None = None,
) -> None:
    """Write an HTML page with a store's counts, charts, dropped records and some `rows`.

    Images that are kept as paths are looked for in `image_dir`. `decode` turns ids into text
    where the store holds no tokenizer. Of a big store, a fixed random sample is charted.
    """
    rows = integer("rows", rows, 0)
    if is_url(os.fspath(out)) or os.path.isdir(out):
        raise UsageError("The report's path must name a local file, such as report.html.")
    if image_dir is not None and not os.path.isdir(image_dir):
        raise UsageError(f"The image folder {image_dir} is not a local folder.")
    text = report(open_store(store), rows, image_dir, decode)
    with replace_file(out) as file:
        file.write(text.encode())
