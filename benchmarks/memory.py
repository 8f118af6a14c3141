"""Private memory while loading."""

from benchmarks import formats, load, reading, report


def measure(run):
    def growth(name, rows):
        folder, hashes = load.checked(run, name), formats.hashes(run)
        return run.call(name, reading.growth, name, folder, hashes, rows)

    many, few = (10**4, 300) if run.quick else (10**6, 10**4)
    ours = run.compare("reads", ["h5store"], lambda name: growth(name, many))["h5store"]
    yield report.row(f"Growth over {report.power(many)} reads", "MB", ours["grown"], under=50)
    found = run.compare("memory", load.NAMES, lambda name: growth(name, few), repeats=1)
    yield from report.against("Peak memory of loading", "MB", found, "mb")
