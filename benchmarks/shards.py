"""Opening a store of 5,000 shards."""

from benchmarks import formats, reading, report, stores, system


def measure(run):
    folder = run.made("stores/5000", lambda out: stores.listed(run, out, shards=5000))
    arguments = reading.first_batch, "h5store", folder, formats.hashes(run)
    system.warm(stores.full_shard(run))
    found = run.compare("shards", ["h5store"], lambda name: run.call(name, *arguments))
    yield report.row("Open 5,000 shards, first batch", "s", found["h5store"]["seconds"], under=1)
