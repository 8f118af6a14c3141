"""Preparing the large text, on which the peers take minutes."""

from benchmarks import corpus, prepare, report


def measure(run):
    found, title = prepare.race(run, "large", corpus.large(run), "--compact")
    yield from report.against(title, "s", found, "process_seconds", {"fastest": 15}, chart=True)
    title = f"{title}, largest process"
    yield report.row(title, "MB", found["h5store"]["process_mb"], under=1000)
    yield from report.against(title, "MB", found, "process_mb")
