"""Loading in process, with none of the data in the page cache."""

from benchmarks import formats, load, reading, report, system
from benchmarks.measuring import Failure


def measure(run):
    def speed(name):
        folder, hashes = load.checked(run, name), formats.hashes(run)
        system.evict(folder)
        if (share := system.cached_share(folder)) > 0.001:
            raise Failure(f"{share:.1%} of its files stayed in the page cache")
        return run.call(name, reading.first_batches, name, folder, hashes, 5 if run.quick else 100)

    found = run.compare("cold", (*load.NAMES, "memmap_random"), speed)
    return report.against("Load, cold cache", load.UNIT, found, "speed", {"memmap": 5}, chart=True)
