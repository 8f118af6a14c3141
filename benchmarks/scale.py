"""Preparing ten times the input, and one very long document."""

from benchmarks import corpus, report, stores


def measure(run):
    inputs = {
        "h5store 1x": corpus.text(run),
        "h5store 10x": corpus.large(run),
        "h5store document": corpus.one_document(run),
    }

    def prepare(name):
        return stores.prepare(run, inputs[name], run.scratch("out"), "--compact")

    once, tenfold, document = run.compare("scale", inputs, prepare).values()
    for unit, key, most in ("s", "process_seconds", 11), ("MB", "process_mb", 1.3):
        title = "Prepare ten times the input"
        yield report.row(title, unit, tenfold[key], "the input once", once[key], most=most)
    title = f"Prepare one document of {corpus.document_size(run) / 1e6:.0f} MB"
    yield report.row(title, "MB", document["process_mb"], under=2000)
