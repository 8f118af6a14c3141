"""The first batch after a resume at 90%: of 10^10 samples, and of the main store for all."""

from benchmarks import formats, load, reading, report, stores, system

_NAMES = ("h5store", "litdata", "grain", "datasets", "mosaic")  # the others keep no state


def measure(run):
    def resume(name, folder, state):
        return run.call(name, reading.first_batch, name, folder, formats.hashes(run), state)

    def on_main(name):
        folder, state = formats.folder(run, name), load.state(run, name)
        system.warm(folder)
        return resume(name, folder, state)

    samples, state = stores.huge_size(run), run.scratch("state.pt")
    huge = run.made("stores/huge", lambda out: stores.listed(run, out, samples=samples))
    run.call("h5store", reading.seek, huge, state)
    system.warm(stores.full_shard(run))
    ours = run.compare("huge", ["h5store"], lambda name: resume(name, huge, state))["h5store"]
    shards = len(list(huge.glob("*.h5")))
    for when, key in ("once open", "_once_open"), (f"with opening {shards:,} shards", ""):
        title = f"Resume in {report.power(samples)} samples, {when}"
        yield report.row(title, "s", ours[f"seconds{key}"], under=1)
        yield report.row(title, "MB", ours[f"mb{key}"], under=50)
    yield from report.against(
        "Open and resume", "s", run.compare("resume", _NAMES, on_main), "seconds"
    )
