"""Bytes on disk, and padding."""

import h5store
from benchmarks import corpus, formats, report, stores, system


def measure(run):
    def bytes_a_token(name):
        return {"bytes": system.size(formats.folder(run, name)) / tokens, "process_seconds": 0}

    tokens = h5store.open(stores.main(run)).info()["tokens"]
    found = run.compare("disk", ["h5store", *formats.WRITERS], bytes_a_token, repeats=1)
    yield report.row("Disk, --compact", "bytes/token", found["h5store"]["bytes"], most=2.4)
    yield from report.against("Disk, --compact", "bytes/token", found, "bytes")

    out = run.scratch("best-fit")
    stores.prepare(run, corpus.text(run), out, "--packing", "best-fit")
    info = h5store.open(out).info()
    yield report.row("Disk, with plain labels", "bytes/token", system.size(out) / info["tokens"])
    padding = 1 - info["tokens"] / (info["rows"] * corpus.SEQ_LEN)
    yield report.row("Padding of best-fit", "%", 100 * padding, under=1)
