"""Feed the kernel damaged records, indexes and offsets. Any bad access ends the process.

`python tests/kernel/fuzz.py ROUNDS` builds it with AddressSanitizer and UBSan, and runs that.
"""

import collections
import contextlib
import importlib.util
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from h5store.core.schema import TEXT, Schema
from h5store.kernel.compiled import HASH, fields_of

SOURCES = sorted((Path(__file__).parents[2] / "h5store" / "kernel").glob("*.c"))
EXTREMES = [-(2**63), -(2**31), -9, -1, 0, 1, 7, 8, 9, 63, 64, 2**31 - 1, 2**32, 2**62, 2**63 - 1]
rng = random.Random(0)


def damaged(values):
    """Return whole numbers as they are, or with one changed, or with the last cut off."""
    array, chance = np.array(values, np.int64), rng.random()
    if array.size and chance < 0.12:
        place = rng.randrange(array.size)
        nearby = int(array.flat[place]) + rng.randint(-9, 9)
        array.flat[place] = rng.choice([rng.choice(EXTREMES), nearby])
    return array[:-1].copy() if chance > 0.99 else array


def number(value):
    return int(damaged([value, value])[0])


def random_records(count):
    """Return records of random bytes, with lengths that mostly fit."""
    width = rng.choice([1, 7, 8, 9, 63, 64, 65, 130, 512])
    fields = TEXT.fields(rng.choice(["uint16", "uint32"]), [width], rng.random() < 0.3)
    dtype = Schema(layout="text", fields=fields).dtype
    records = np.frombuffer(bytearray(rng.randbytes(count * dtype.itemsize)), dtype).copy()
    for name in ("loss_mask", "doc_start"):
        if rng.random() < 0.5:
            records[name] = rng.choice([0, 255])
    records["length"] = [rng.choice([rng.randint(0, width), width, 2**32 - 1]) for _ in records]
    return records


def shard_file(file, records):
    """Write records with right checksums as two shards, and return their table."""
    size, seeds = records.itemsize, [rng.getrandbits(63) for _ in range(2)]
    for row in range(len(records)):
        data = records[row : row + 1].tobytes()[:-8]
        records["checksum"][row] = xxh3_64_intdigest(data, seeds[row // 3] ^ row % 3)
    data = bytearray(records.tobytes())
    if rng.random() < 0.1:
        data[rng.randrange(len(data))] ^= 1
    file.truncate(0)
    os.pwrite(file.fileno(), data[: rng.choice([len(data)] * 9 + [size + 1])], 0)
    table = np.array([[0, 0, seeds[0]], [0, 3 * size, seeds[1]]], np.int64)
    table = damaged(table)
    table[:, 0] = rng.choice([file.fileno()] * 20 + [-1, 2**40])  # never another file's
    return table


def random_runs(total, id_size, most):
    """Return the starts of some runs, and the ids, flags and lengths that take them."""
    lengths = [rng.randint(0, min(total, most)) for _ in range(rng.randint(0, 4))]
    starts = [rng.randint(0, total - length) for length in lengths]
    size = max(0, sum(lengths) + rng.choice([0] * 9 + [-1, 1]))
    ids, flags = np.empty(size * id_size, np.uint8), np.empty(size, np.uint8)
    return (
        damaged(starts),
        ids,
        rng.choice([flags] * 8 + [flags[1:].copy(), None]),
        damaged(lengths),
    )


def read_blocks(native, file):
    stored = random_records(6)
    size, source = stored.itemsize, (shard_file(file, stored), damaged([0, 3, 6]), 0, HASH)
    fields = damaged([size, 1, size, 0, -1, -1, -1, -1])
    return native.read_runs(*source, fields, *random_runs(6, size, 1)) >= 0


def read_runs(native, file):
    stored = random_records(6)
    (fields, id_type), total = fields_of(stored.dtype, ""), stored["input_ids"].size
    source = shard_file(file, stored), damaged([0, total // 2, total]), 0, HASH
    runs = random_runs(total, id_type.itemsize, total // rng.randint(1, 6))
    return native.read_runs(*source, damaged(fields), *runs) >= 0


def unpack(native, _):
    stored = random_records(rng.randint(0, 6))
    (fields, id_type), total = fields_of(stored.dtype, ""), stored["input_ids"].size
    blocks = rng.choice([stored] * 9 + [stored[1:].copy(), stored.view(np.uint8)[1:].copy()])
    runs = random_runs(total, id_type.itemsize, total // rng.randint(1, 6))
    return native.read_runs(blocks, damaged([0, total]), 0, 0, damaged(fields), *runs) >= 0


def read_ids(native, file):
    id_size, total = rng.choice([2, 4]), 600
    file.truncate(0)
    os.pwrite(file.fileno(), rng.randbytes(rng.choice([4 * total] * 9 + [99])), 0)
    source = file.fileno(), number(0), number(id_size), number(2**32)
    edges = damaged([0, 5, 5, 300, total])
    return native.read_ids(*source, edges, *random_runs(total, id_size, 200)) >= 0


def build_batch(native, _):
    width, id_size = rng.choice([0, 1, 7, 33, 64, 130]), rng.choice([2, 4])
    lengths = [rng.choice([rng.randint(0, width), width, width + 1, width + 70]) for _ in range(3)]
    shifted, isolated, padded, left = form = [rng.random() < 0.5 for _ in range(4)]
    ids, flags = (rng.randbytes(sum(lengths) * size) for size in (id_size, 1))
    flags = rng.choice([flags, flags[:1] * len(flags)])
    tokens = np.frombuffer(ids, np.uint8).copy(), np.frombuffer(flags, np.uint8).copy()
    size = 3 * width if padded else sum(min(length, width) for length in lengths)
    size = max(0, size + rng.choice([0] * 9 + [-1, 1]))
    planes = 2 + (shifted or not isolated) + (shifted or isolated or left)
    wide, narrow = np.empty(planes * size, np.int64), np.empty((2 - padded) * size + 1, np.int32)
    source = *tokens, damaged(lengths), number(id_size)
    return bool(native.build_batch(*source, *form, number(width), number(5), wide, narrow))


def best_fit(native, _):
    lengths = np.array([rng.randint(0, 20) for _ in range(rng.randint(0, 30))], np.int64)
    order, out = np.argsort(-lengths), [np.empty(len(lengths), np.int64) for _ in range(2)]
    return native.best_fit(damaged(lengths), damaged(order), number(20), *out) > 0


TARGETS = read_blocks, read_runs, unpack, read_ids, build_batch, best_fit


def fuzz(path, rounds):
    """Print how often each function did its work, and did not merely refuse it."""
    spec = importlib.util.spec_from_file_location("native", path)
    native = importlib.util.module_from_spec(spec)
    done = collections.Counter()
    with tempfile.TemporaryFile() as file:
        for _ in range(rounds):
            for target in TARGETS:
                with contextlib.suppress(ValueError):
                    done[target.__name__] += target(native, file)
    print(*(f"{name} {count}" for name, count in done.items()), sep="\n")


def sanitized_run(rounds):
    """Return the finished fuzzing process, or None where the compiler has no AddressSanitizer."""
    asked = subprocess.run(["cc", "-print-file-name=libasan.so"], capture_output=True, text=True)
    runtime = asked.stdout.strip()
    if not os.path.isabs(runtime):
        return None
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "native.so")
        flags = "-O1 -g -shared -fPIC -fsanitize=address,undefined -fno-sanitize-recover=all"
        include = f"-I{sysconfig.get_paths()['include']}"
        subprocess.run(["cc", *flags.split(), include, *SOURCES, "-o", built], check=True)
        more = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
        command = [sys.executable, __file__, str(rounds), built]
        return subprocess.run(command, env=os.environ | more, capture_output=True, text=True)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        fuzz(sys.argv[2], int(sys.argv[1]))
    else:
        result = sanitized_run(int(sys.argv[1])) or sys.exit("cc has no AddressSanitizer.")
        print(result.stdout + result.stderr)
        sys.exit(result.returncode)
