"""The report command."""

from typing import Annotated

import typer

from h5store.cli import inspection
from h5store.display.text import harmless
from h5store.inspection.report import write_report


def report(
    folders: inspection.Folders,
    out: Annotated[str, typer.Option(metavar="FILE", help="The page to write.")] = "report.html",
    rows: Annotated[int, typer.Option(help="How many sample rows to show.")] = 12,
    image_dir: Annotated[
        str | None, typer.Option(help="Where to find images that are kept as paths.")
    ] = None,
    tokenizer: inspection.Tokenizer = None,
    seq_len: inspection.SeqLen = None,
    features: inspection.Features = None,
) -> None:
    """Write one HTML page with counts, charts, what was dropped, and sample rows."""
    store = inspection.opened(folders, seq_len, features, tokenizer)
    decode = inspection.decoder(tokenizer)
    write_report(store, out, rows=rows, image_dir=image_dir, decode=decode)
    print(harmless(f"Wrote {out}."))
