"""A damaged store, or a stranger's, gives the right data or an error that names the file."""

import json
import os
import random
import shutil
import tracemalloc

import h5py
import numpy as np
import pytest
import xxhash
import zstandard
from faults import contents, flip, manifest_of, rewrite
from made import document_schema, documents_of, numbers, read, store_of

import h5store
from h5store import StoreError
from h5store.core.runs import Runs
from h5store.format import blocks
from h5store.numpy import Dataset
from h5store.validation import read_yaml

TEXTS = [f"text {n} " * 3 for n in range(20)]


@pytest.fixture
def folder(tmp_path):
    store_of(tmp_path / "store", [*TEXTS, {"text": 5}], on_error="skip")
    return tmp_path / "store"


@pytest.fixture
def three(tmp_path):
    """The paths of three shards of the same size."""
    numbers(tmp_path / "store", 12, shard_rows=4)
    return sorted((tmp_path / "store").glob("*.h5"))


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


def everything(folder):
    store = h5store.open(folder)
    samples = read(store, columns=store.columns, images=bool(store.schema.images))
    arrays = [part for whole in (*samples.sequences, *samples.columns.values()) for part in whole]
    values = [part.tolist() for part in arrays if part is not None]
    origins = [store.origin(number) for number in range(len(store))]
    return store.fingerprint, values, samples.images, origins, list(store.rejected())


@pytest.mark.usefixtures("loops")
def test_a_flipped_bit_in_any_byte_of_a_record_names_the_shard_and_the_row(three):
    offset = manifest_of(three[1].parent)["shards"][1]["offset"]
    for byte in range(16):
        flip(three[1], offset + 2 * 16 + byte, byte % 8)
        store = h5store.open(three[1].parent)
        assert store[5]["value"] == 5
        with pytest.raises(StoreError, match=f"{three[1].name}, row 2: the checksum is wrong"):
            store[6]
        flip(three[1], offset + 2 * 16 + byte, byte % 8)


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        *(("rows", pattern) for pattern in ["shard-*", "rejected-*", "manifest.json"]),
        *(("documents", pattern) for pattern in ["shard-*", "inputs-*", "manifest.json"]),
        ("compressed", "shard-*"),
    ],
)
def test_a_flipped_bit_anywhere_gives_the_right_data_or_names_the_file(
    request, tmp_path, kind, pattern
):
    folder = request.getfixturevalue("folder") if kind == "rows" else tmp_path
    if kind != "rows":
        written(folder, kind == "compressed")
    [path], right, rng = folder.glob(pattern), everything(folder), random.Random(0)
    for _ in range(80 if pattern == "shard-*" else 30):
        place = rng.randrange(path.stat().st_size), rng.randrange(8)
        flip(path, *place)
        try:
            assert everything(folder) == right
        except StoreError as error:
            assert path.name in str(error)
        if pattern != "manifest.json":  # where a space may become another kind of space
            with pytest.raises(StoreError, match=path.name):
                h5store.open(folder).verify()
        flip(path, *place)


@pytest.mark.parametrize("dataset", ["labels", "attention_mask"])
def test_verify_compares_the_plain_datasets_with_the_records(folder, dataset):
    [shard] = manifest_of(folder)["shards"]
    span = shard["side"][dataset]
    flip(folder / shard["name"], span["offset"] + 3 * span["size"] // shard["rows"])
    with pytest.raises(StoreError, match=f"row 3: `{dataset}` does not agree"):
        h5store.open(folder).verify()


def test_damaged_origins_are_not_reported_as_lines(folder):
    [shard] = manifest_of(folder)["shards"]
    flip(folder / shard["name"], shard["side"]["origins"]["offset"])
    with pytest.raises(StoreError, match=f"{shard['name']}: the checksum of its origins"):
        h5store.open(folder).origin(0)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("fault", ["cut", "grown", "missing", "swapped", "pipe", "folder"])
@pytest.mark.parametrize("kind", ["rows", "documents", "compressed"])
def test_a_shard_that_is_not_the_manifests_is_named(tmp_path, kind, fault, cached):
    folder = tmp_path / "store"
    if kind == "rows":
        numbers(folder, 3, shard_rows=1)
    else:
        written(folder, kind == "compressed", count=3, shard_tokens=600)
    right, (_, second, third) = list(h5store.open(folder)), sorted(folder.glob("*.h5"))
    data = second.read_bytes()
    second.unlink()
    other = {"cut": data[:-1], "grown": data + b"x", "swapped": third.read_bytes()}
    if fault in other:
        second.write_bytes(other[fault])
    elif fault != "missing":
        (os.mkfifo if fault == "pipe" else os.mkdir)(second)
    store = h5store.open(folder, cache_dir=tmp_path / "cache" if cached else None)
    np.testing.assert_equal([store[0], store[2]], right[::2])
    attempts = [lambda: store[1], store.verify]
    if kind != "rows":  # tokens alone are read without the index
        attempts.append(lambda: store.read_runs(Runs(np.array([600]), np.array([5]))))
    for attempt in attempts:
        with pytest.raises(StoreError, match=second.name):
            attempt()


@pytest.mark.usefixtures("loops")
@pytest.mark.parametrize("unit", ["rows", "documents"])
def test_damage_to_an_open_shard_is_named(tmp_path, unit):
    store = numbers(tmp_path, 9) if unit == "rows" else documents_of(tmp_path, [[5] * 9] * 9)
    np.testing.assert_equal(store[0], store[0])
    [shard] = store.manifest.shards
    flip(tmp_path / shard.name, shard.offset + 2)
    with pytest.raises(StoreError, match=f"{shard.name}, .* 0: the checksum is wrong"):
        store[0]
    os.truncate(tmp_path / shard.name, shard.offset + 4)
    with pytest.raises(StoreError, match=f"{shard.name} was cut short"):
        store[0]


def test_verify_lists_every_damaged_file_of_every_store(three, tmp_path):
    shutil.copytree(three[0].parent, tmp_path / "copy")
    damaged = [three[0], three[2], tmp_path / "copy" / three[1].name]
    for path in damaged:
        flip(path, 20)
    with pytest.raises(StoreError) as caught:
        h5store.open([three[0].parent, tmp_path / "copy"]).verify()
    assert [line.split()[0] for line in str(caught.value).splitlines()[:-1]] == [*map(str, damaged)]


def test_a_folder_that_is_no_store_says_what_it_is(three, tmp_path):
    with pytest.raises(StoreError, match=f"no store at {tmp_path}. Did you mean .*/store"):
        h5store.open(tmp_path)
    with pytest.raises(StoreError, match="is a file"):
        h5store.open(three[0])
    (three[0].parent / "manifest.json").unlink()
    with pytest.raises(StoreError, match="store is unfinished"):
        h5store.open(three[0].parent)


@pytest.mark.parametrize("text", ["", "[]", '{"name": "an app"}', "[" * 100_000, "\0\0\0"])
def test_another_file_named_manifest_is_refused(tmp_path, text):
    (folder := tmp_path / "100%").mkdir()
    (folder / "manifest.json").write_text(text)
    with pytest.raises(StoreError, match=r"100%/manifest\.json is (damaged|not an h5store)"):
        h5store.open(folder)


def in_shard(**changes):
    return lambda body: body["shards"][0].update(changes)


HASH = "0" * 16
EDITS = [
    in_shard(name="../elsewhere.h5"),
    in_shard(name=f"/tmp/shard-000000-00000-{HASH}.h5"),
    in_shard(name=f"shard-000000-00000-{HASH}.h5"),
    in_shard(rows=10**9),
    in_shard(rows=10**30, size=10**40),
    in_shard(offset=-1),
    in_shard(side={"origins": {"offset": 0, "size": 3, "hash": HASH}}),
    lambda body: body.update(files={"../notes.txt": HASH}),
    lambda body: body.update(files={f"tokenizer-{HASH}/../../notes.txt": HASH}),
    lambda body: body.update(shards=[]),
    lambda body: body.update(fields=[]),
    lambda body: body.update(inputs=[]),
    lambda body: body.update(images="paths"),
    lambda body: body.update(self=1),
    lambda body: body.update(details={"dtypes": {"length": "object"}}),
    lambda body: body["fields"][0].update(dtype="object"),
    lambda body: body["fields"][0].update(shape=[10**30]),
    lambda body: body["fields"][1].update(shape=[]),
    lambda body: body["fields"][1].update(name="checksum"),
    lambda body: body["fields"][1].update(name="other"),
]


@pytest.mark.parametrize("edit", EDITS)
def test_a_manifest_cannot_name_other_files_or_contradict_itself(folder, edit):
    rewrite(folder, edit)
    with pytest.raises(StoreError, match=r"manifest\.json is damaged"):
        h5store.open(folder)


def test_a_manifest_that_is_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "manifest.json")
    with pytest.raises(StoreError, match="not a plain file"):
        h5store.open(tmp_path)


def test_a_store_of_links_to_its_files_reads_like_any_other(folder, tmp_path):
    (links := tmp_path / "links").mkdir()
    for path in folder.iterdir():
        (links / path.name).symlink_to(path)
    assert everything(links) == everything(folder)


def test_a_link_yields_no_other_file(three, tmp_path):
    (tmp_path / "private").write_bytes(b"p" * three[0].stat().st_size)
    three[0].unlink()
    three[0].symlink_to(tmp_path / "private")
    with pytest.raises(StoreError, match="the checksum is wrong"):
        h5store.open(three[0].parent)[0]


def test_an_overwrite_writes_and_deletes_through_no_link(tmp_path):
    store_of(tmp_path / "mine", TEXTS, splits="train=0.5,val=0.5")
    store_of(folder := tmp_path / "store", TEXTS)
    before = contents(tmp_path / "mine")
    for name in ("val", f"tokenizer-{HASH}", ".h5store-work"):
        (folder / name).symlink_to(tmp_path / "mine" / "val")
    with pytest.raises(StoreError, match=r"\.h5store-work is a link"):
        store_of(folder, TEXTS[1:], overwrite=True)
    (folder / ".h5store-work").unlink()
    store_of(folder, TEXTS[1:], overwrite=True)
    assert contents(tmp_path / "mine") == before


def test_a_stores_tokenizer_cannot_name_a_file_outside_it(folder, tmp_path):
    (tmp_path / "private.txt").write_text("[UNK]\nprivate\n")
    config = {"tokenizer_class": "EsmTokenizer", "vocab_file": str(tmp_path / "private.txt")}
    files = {"tokenizer_config.json": json.dumps(config), "vocab.txt": "<unk>\npublic\n"}
    (folder / f"tokenizer-{HASH}").mkdir()
    for name, text in files.items():
        (folder / f"tokenizer-{HASH}" / name).write_text(text)
    hashes = {
        f"tokenizer-{HASH}/{n}": xxhash.xxh3_64_hexdigest(t.encode()) for n, t in files.items()
    }
    rewrite(folder, lambda body: body.update(files=hashes))
    assert h5store.open(folder).decode(np.array([1])) == "public"


@pytest.mark.parametrize("text", ["a: !!python/object/apply:os.getpid []", "a: 2020-13-45"])
def test_a_config_is_plain_data_or_is_refused(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(h5store.UsageError, match=r"config\.yaml is not plain YAML"):
        read_yaml(tmp_path / "config.yaml")


def test_a_config_of_nested_aliases_is_refused_without_expanding_them(tmp_path):
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12)]
    (tmp_path / "config.yaml").write_text("\n".join(["k0: &k0 1", *levels, "limit: *k11"]))
    with pytest.raises(h5store.UsageError, match="limit="):
        store_of(tmp_path / "store", TEXTS, config=tmp_path / "config.yaml")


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


@pytest.mark.usefixtures("loops")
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


EDITS_OF_DOCUMENTS = [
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


@pytest.mark.parametrize("edit", EDITS_OF_DOCUMENTS)
def test_a_manifest_of_documents_cannot_contradict_itself(tmp_path, edit):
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
