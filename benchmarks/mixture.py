"""Mixtures of split stores: 100 huge ones to a first batch, and 10 against one store's speed."""

from benchmarks import formats, load, reading, report, stores, system


def measure(run):
    samples = stores.huge_size(run)

    def make_hundred(out):
        for number in range(100):  # of many sizes, which add up to `samples`
            stores.listed(run, out / f"{number:02}", samples=samples * (number + 1) // 5050)

    hundred = run.made("stores/hundred", make_hundred)
    arguments = reading.first_batch, "h5store_mixture", hundred, formats.hashes(run)
    system.warm(stores.full_shard(run))
    ours = run.compare("hundred", ["h5store"], lambda name: run.call(name, *arguments))["h5store"]
    title = f"Mixture of 100 sources, {report.power(samples)} samples, first batch"
    yield report.row(title, "s", ours["seconds"], under=2)
    yield report.row(f"{title} once open", "s", ours["seconds_once_open"])

    folders = {
        "h5store_mixture": run.made("stores/ten", lambda out: _cut_in_ten(run, out)),
        "h5store": stores.main(run),
    }
    found = run.compare("mixture", folders, lambda name: load.warm_speed(run, name, folders[name]))
    mixed, plain = (found[name]["speed"] for name in folders)
    yield report.row("Mixture of 10 split stores", load.UNIT, mixed, "one store", plain, least=0.7)


def _cut_in_ten(run, out):
    for number in range(10):
        stores.rewrite(run, out / str(number), slice(number, None, 10))
