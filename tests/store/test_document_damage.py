"""A damaged store of documents, or a stranger's, gives the right data or names the place."""

import json
import os
import random
import tracemalloc

import h5py
import numpy as np
import pytest
import xxhash
import zstandard
from faults import flip, manifest_of, rewrite
from made import document_schema, documents_of

import h5store
from h5store import StoreError
from h5store.format import blocks
from h5store.numpy import Dataset

both = pytest.mark.parametrize("compress", [False, True])


def written(folder, compress=False, count=8, **options):
    """Write a store that has every kind of table, and return the path of its first shard."""
    rng = np.random.default_rng(0)
    ids = [rng.integers(0, 256, 600).tolist() for _ in range(count)]
    documents_of(
        folder,
        ids,
        document_schema(images="embedded"),
        compress,
        images=[[b"image %d" % number] for number in range(count)],
        columns={"score": [None, *range(1, count)], "url": [f"u{n}" for n in range(count)]},
        per_token={"weight": [np.array(one, np.uint8) for one in ids]},
        **options,
    )
    return min(folder.glob("*.h5"))


def everything(folder, **options):
    store = h5store.open(folder, **options)
    numbers = np.arange(len(store))
    columns = [store.column(name, numbers) for name in store.columns]
    return (
        store.read(numbers).tobytes(),
        [(column.values.tolist(), column.valid.tolist()) for column in columns],
        [(store.origin(number), store.images(number)) for number in numbers],
    )


def extent(shard, dataset):
    with h5py.File(shard, locking=False) as file:
        return file[dataset].id.get_offset(), file[dataset].nbytes


def forge(shard, change):
    """Edit a shard's directory as its author could, leaving good checksums."""
    offset, size = extent(shard, "directory")
    data = bytearray(shard.read_bytes())
    directory = json.loads(data[offset : offset + size])
    change(directory, data)
    for table in directory["tables"].values():
        if table.pop("forged", False):
            stop = table["offset"] + np.prod(table["shape"]) * np.dtype(table["dtype"]).itemsize
            table["checksums"] = xxhash.xxh3_64_hexdigest(data[table["offset"] : stop])
    text = json.dumps(directory).encode()
    span = {"offset": len(data), "size": len(text), "hash": xxhash.xxh3_64_hexdigest(text)}
    shard.write_bytes(data + text)

    def moved(body):
        body["shards"][0]["side"]["directory"] = span
        body["shards"][0]["size"] += len(text)

    rewrite(shard.parent, moved)


PLACES = {
    "blocks": r", block \d: ",
    "index": ", page 0 of the index: the checksum is wrong",
    "frames": ", page 0 of the offset table: the checksum is wrong",
    "marks.line": ", page 0 of the mark 'line'",
    "valid.score": ", page 0 of the column 'score'",
    "values.score": ", page 0 of the column 'score'",
    "spans.url": ", page 0 of the column 'url'",
    "values.url": ", page 0 of the column 'url'",
    "values.weight": ", page 0 of the column 'weight'",
    "attached": ", page 0 of the index of images",
    "attachments": r"(, document \d: the checksum of its images|.*`attachments` has a wrong hash)",
    "directory": ": the checksum of its directory is wrong",
}


@pytest.mark.parametrize(
    ("dataset", "compress"), [("blocks", False), *((name, True) for name in PLACES)]
)
def test_a_flipped_bit_in_each_dataset_names_the_shard_and_the_place(tmp_path, dataset, compress):
    shard = written(tmp_path, compress)
    offset, size = extent(shard, dataset)
    for byte in (0, size // 2, size - 1):
        flip(shard, offset + byte)
        for attempt in (lambda: everything(tmp_path), h5store.open(tmp_path).verify):
            with pytest.raises(StoreError, match=shard.name + PLACES[dataset]):
                attempt()
        flip(shard, offset + byte)


@both
@pytest.mark.parametrize("pattern", ["shard-*", "inputs-*", "manifest.json"])
def test_a_flipped_bit_anywhere_gives_the_right_data_or_names_the_file(tmp_path, pattern, compress):
    written(tmp_path, compress)
    [path], right, rng = tmp_path.glob(pattern), everything(tmp_path), random.Random(0)
    for _ in range(80 if pattern == "shard-*" else 15):
        place = rng.randrange(path.stat().st_size), rng.randrange(8)
        flip(path, *place)
        try:
            assert everything(tmp_path) == right
        except StoreError as error:
            assert path.name in str(error)
        if pattern != "manifest.json":  # where a space may become another kind of space
            with pytest.raises(StoreError, match=path.name):
                h5store.open(tmp_path).verify()
        flip(path, *place)


def test_damage_spoils_only_its_own_block_or_page_and_is_never_cached(tmp_path):
    store = documents_of(tmp_path, [[7]] * 3000)
    [shard] = tmp_path.glob("*.h5")
    flip(shard, store.manifest.shards[0].offset + 1164)
    flip(shard, sum(extent(shard, "index")) - 1)
    for _ in range(2):
        assert [store[number]["input_ids"].tolist() for number in (511, 1024, 2047)] == [[7]] * 3
        for number, place in [(512, "block 1"), (2048, "page 2 of the index")]:
            with pytest.raises(StoreError, match=f"{shard.name}, {place}: the checksum is wrong"):
                store[number]


def test_a_block_in_another_place_is_damage(tmp_path):
    shard = written(tmp_path)
    (offset, _), data = extent(shard, "blocks"), bytearray(shard.read_bytes())
    data[offset : offset + 1164] = data[offset + 1164 : offset + 2328]
    shard.write_bytes(data)
    with pytest.raises(StoreError, match="block 0: the checksum is wrong"):
        h5store.open(tmp_path)[0]


@both
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("fault", ["cut", "missing", "swapped", "pipe"])
def test_a_shard_that_is_not_the_manifests_is_named(tmp_path, fault, cached, compress):
    folder = tmp_path / "store"
    first = written(folder, compress, count=3, shard_tokens=600)
    _, second, third = sorted(folder.glob("*.h5"))
    other = {"cut": second.read_bytes()[:-1], "swapped": third.read_bytes()}
    second.unlink()
    if fault in other:
        second.write_bytes(other[fault])
    elif fault == "pipe":
        os.mkfifo(second)
    store = h5store.open(first.parent, cache_dir=tmp_path / "cache" if cached else None)
    assert [store[number]["url"] for number in (0, 2)] == ["u0", "u2"]
    tokens = np.array([600]), np.array([5])
    for attempt in (lambda: store[1], lambda: store.read_tokens(*tokens), store.verify):
        with pytest.raises(StoreError, match=second.name):
            attempt()


@pytest.mark.parametrize("stated", ["truly", "not", "falsely"])
def test_a_frame_cannot_inflate_past_the_size_of_a_block(tmp_path, monkeypatch, stated):
    bomb = zstandard.ZstdCompressor(write_content_size=stated == "truly").compress(bytes(20 << 20))

    def frames(data, size):
        if stated != "falsely":
            return [bomb]
        return [bomb[:4] + b"\x40" + bomb[5:6] + (size - 256).to_bytes(2, "little") + bomb[6:]]

    monkeypatch.setattr(blocks, "compress", frames)
    store = documents_of(tmp_path, [[1]], compress=True)
    tracemalloc.start()
    try:
        with pytest.raises(StoreError, match="block 0: it is no zstd frame of one block"):
            store[0]
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


def in_table(name, **changes):
    return lambda directory, _: directory["tables"][name].update(changes)


def without(name):
    return lambda directory, _: directory["tables"].pop(name)


def filled(name, dtype=None):
    """Set every bit of a table, which then holds its type's largest number, or -1."""

    def change(directory, data):
        table = directory["tables"][name]
        size = int(np.prod(table["shape"])) * np.dtype(table["dtype"]).itemsize
        data[table["offset"] : table["offset"] + size] = b"\xff" * size
        table.update(forged=True, dtype=dtype or table["dtype"])

    return change


FORGERIES = [
    in_table("index", offset=10**15),
    in_table("index", dtype="object"),
    in_table("index", shape=[7, 2]),
    in_table("index", shape=[16]),
    in_table("index", checksums=""),
    in_table("index", page_rows=0),
    in_table("values.score", dtype="float16", forged=True),
    *map(without, ["index", "frames", "values.score", "values.url", "spans.url", "attached"]),
    *map(filled, ["index", "frames", "spans.url", "values.url", "spans.weight", "attached"]),
    filled("index", "int16"),
    filled("frames", "int16"),
    filled("spans.url", "int8"),
]


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_strangers_tables_cannot_contradict_each_other(tmp_path, forgery):
    forge(written(tmp_path, compress=True), forgery)
    with pytest.raises(StoreError, match=str(tmp_path)):
        everything(tmp_path)


def test_a_directory_may_have_keys_and_tables_that_are_not_known(tmp_path):
    def add(directory, _):
        directory["later"] = directory["tables"]["index"]["later"] = [1]
        directory["tables"]["later"] = directory["tables"]["index"]

    shard, right = written(tmp_path), everything(tmp_path)
    forge(shard, add)
    assert everything(tmp_path) == right


EDITS = [
    lambda body: body.pop("block_tokens"),
    lambda body: body.update(block_tokens=7),
    lambda body: body.update(compression="gzip"),
    lambda body: body.update(layout="custom"),
    lambda body: body.update(version=1),
    lambda body: body.update(unit="rows"),
    lambda body: body.update(inputs=[]),
    lambda body: body["columns"][0].update(dtype="object"),
    lambda body: body["columns"][2].update(dtype=""),
    lambda body: body["shards"][0].update(tokens=10**9),
    lambda body: body["shards"][0].update(side={}),
]


@pytest.mark.parametrize("edit", EDITS)
def test_a_manifest_cannot_contradict_itself(tmp_path, edit):
    written(tmp_path)
    assert manifest_of(tmp_path)["version"] == 2
    rewrite(tmp_path, edit)
    with pytest.raises(StoreError, match=r"manifest\.json is damaged"):
        h5store.open(tmp_path)


def test_a_length_that_leaves_its_shard_is_damage_and_no_overlong_document(tmp_path):
    def lengthen(directory, data):
        index = directory["tables"]["index"]
        np.frombuffer(data, index["dtype"], 2, index["offset"])[1] = 60_000
        index["forged"] = True

    documents_of(tmp_path, [[1] * 600] * 8, document_schema())
    forge(min(tmp_path.glob("*.h5")), lengthen)
    with pytest.raises(StoreError, match="its index points outside it"):
        Dataset(tmp_path).pack(1000, "none", "drop")
