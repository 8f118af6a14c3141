"""Tasks cover the inputs exactly, and their digests follow the content."""

import gzip
import itertools
import json
import pickle
import random
import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from h5store.errors import DataError
from h5store.preprocess.inputs.finding import find_inputs
from h5store.preprocess.inputs.input import Input, ReadOptions
from h5store.preprocess.inputs.planner import plan

TEXTS = [random.Random(number).randbytes(1 + number % 1500).hex() for number in range(3000)]
ROWS = [{"text": text} for text in TEXTS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def tasks_of(source, **options):
    options = ReadOptions(**options)
    return list(plan(find_inputs(source, options), options))


def digests(source):
    return [piece.digest() for task in tasks_of(source) for piece in task]


def read(tasks):
    """Return (true line, record) for one input, read as a worker process would."""
    found, before = [], 0
    for piece in itertools.chain(*pickle.loads(pickle.dumps(tasks))):
        assert piece.lines_before() == before
        reading = piece.read()
        found += [(before + line, record) for line, record in reading]
        before += reading.lines
    return found


def arrow(new):
    def write(path):
        with new(path, pa.schema({"text": pa.string()})) as writer:
            writer.write_table(pa.Table.from_pylist(ROWS), 100)

    return write


def parquet(rows_in_group):
    return lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path, rows_in_group)


def raw(content):
    return lambda path: path.write_bytes(content())


# How to write the file, the line of its first record, and the lines that each record takes.
FILES = {
    "a.jsonl": (raw(lambda: LINES), 1, 1),
    "untidy.json": (raw(lambda: b"\xef\xbb\xbf\n" + LINES.replace(b"\n", b"\r\n\n").strip()), 2, 2),
    "utf-16.jsonl": (raw(lambda: LINES.decode().encode("utf-16")), 1, 1),
    "a.jsonl.gz": (raw(lambda: gzip.compress(LINES, 1)), 1, 1),
    "array.json": (raw(lambda: json.dumps(ROWS, indent=1).encode()), 2, 3),
    "one-line.json": (raw(lambda: json.dumps(ROWS).encode()), 1, 1),
    "a.csv": (raw(lambda: "\n".join(["text", *TEXTS]).encode()), 2, 1),
    "a.txt": (raw(lambda: "\n".join(TEXTS).encode()), 1, 1),
    "a.parquet": (parquet(100), 1, 1),
    "one-group.parquet": (parquet(10_000), 1, 1),
    "file.arrow": (arrow(pa.ipc.new_file), 1, 1),
    "stream.arrow": (arrow(pa.ipc.new_stream), 1, 1),
}


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_tasks_cover_a_big_file_exactly(tmp_path, name, remote):
    write, first, step = FILES[name]
    source = path = tmp_path / name
    write(path)
    if remote:
        source = "memory://plan/" + name
        fsspec.filesystem("memory").pipe(source, path.read_bytes())
    tasks = tasks_of(source, text_unit="line")
    assert 4 <= len(tasks) <= 8
    assert read(tasks) == [(first + step * number, row) for number, row in enumerate(ROWS)]
    assert sum(piece.size for (piece,) in tasks) == path.stat().st_size
    assert len({piece.digest() for (piece,) in tasks}) == len(tasks)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "stream.arrow"])
def test_a_digest_follows_its_own_bytes_and_not_the_path(tmp_path, name):
    path = tmp_path / name
    FILES[name][0](path)
    before = digests(path)
    assert digests(shutil.copy(path, tmp_path / f"moved-{name}")) == before
    path.write_bytes(path.read_bytes().replace(TEXTS[1400][100:120].encode(), b"x" * 20))
    assert sum(old != new for old, new in zip(before, digests(path), strict=True)) == 1


def test_digests_of_python_records_follow_their_content():
    def values():
        yield from (b"a", b"b", "a", "\ud800", "\ud801", 10**30, None)
        yield from (np.arange(5000), np.arange(5000) % 4999, np.arange(5000).reshape(2, -1))
        yield from (Image.new("RGB", (2, 2), color) for color in ("red", "blue"))

    first, second = ([digests([{"x": value}])[0] for value in values()] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)


def test_small_files_are_bundled_in_order(tmp_path):
    for number in range(100):
        lines = LINES.splitlines(keepends=True)[number::100]
        (tmp_path / f"{number:02}.jsonl.gz").write_bytes(gzip.compress(b"".join(lines), 1))
    tasks = tasks_of(tmp_path)
    assert 4 <= len(tasks) <= 10
    assert [piece.input for task in tasks for piece in task] == list(range(100))
    assert len(tasks_of(tmp_path / "00.jsonl.gz")) == 1
    limited = [r for task in tasks_of(tmp_path, limit=32) for p in task for _, r in p.read()]
    assert limited == ROWS[::100] + ROWS[1::100][:2]


@pytest.mark.parametrize(
    ("megabytes", "fewest", "most"), [(0.9, 1, 1), (75, 14, 20), (750, 32, 64), (4e6, 7800, 8200)]
)
def test_tasks_grow_with_the_input(megabytes, fewest, most):
    options = ReadOptions()
    inputs = [Input("a.txt", int(megabytes * 2**20 / 40_000), "text", options)] * 40_000
    assert fewest <= len(list(plan(inputs, options))) <= most


def test_planning_reads_no_further_than_it_must():
    numbers = itertools.count()
    tasks = tasks_of(({"text": str(number)} for number in numbers), limit=5)
    assert read(tasks) == [(number + 1, {"text": str(number)}) for number in range(5)]
    assert next(numbers) == 5
    endless = find_inputs(itertools.cycle(ROWS), ReadOptions())
    assert read([next(plan(endless, ReadOptions()))])[0] == (1, ROWS[0])


def test_a_file_that_shrinks_after_planning_is_an_error(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    tasks = tasks_of(tmp_path / "a.jsonl")
    (tmp_path / "a.jsonl").write_bytes(LINES[:-10])
    with pytest.raises(DataError, match=r"a\.jsonl shrank"):
        read(tasks)
