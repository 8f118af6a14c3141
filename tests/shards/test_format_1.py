"""The files of a row store, read without h5store: by h5py, and by docs/format.md alone."""

import io
import json
import math
import shutil
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import slow_order
import xxhash
from faults import FAST, corpus, flip, manifest_of, rewrite
from made import column_of, jsonl, numbers, store_of

import h5store
from h5store.core.samples import Samples
from h5store.core.schema import Field, Schema
from h5store.loaders import HDF5Dataset, RestartableDataLoader
from h5store.preprocess import prepare
from h5store.shards.writer import new_store
from h5store.storage.folder import Folder

pytestmark = pytest.mark.filterwarnings("ignore::h5store.preprocess.api.SummaryWarning")

CODES = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"}
for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True):
    CODES |= {f"int{bits}": code, f"uint{bits}": code.upper()}
KINDS = {
    "concat": ([f"text {n} é " * n for n in range(1, 12)], {"seq_len": 13}),
    "best-fit": ([f"{n} " * n for n in range(1, 12)], {"packing": "best-fit"}),
    "completion": ([{"prompt": "2+2=", "completion": str(n)} for n in range(5)], {}),
    "preference": ([{"prompt": "a", "chosen": "bb", "rejected": "c" * n} for n in (1, 4)], {}),
    "classes": ([{"text": "ab" * n, "label": n % 2} for n in range(1, 6)], {}),
    "seq2seq": ([{"prompt": "abc", "completion": "d"}], {"task": "seq2seq", "target_seq_len": 4}),
}


def digest(*values):
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_64_hexdigest(text.encode())


def parsed(fields, data):
    values = {}
    for field in fields:
        shape = field["shape"]
        if field["dtype"] == "bits":
            size = math.ceil(shape[-1] / 8)
            flat = [int(bit) for byte in data[:size] for bit in f"{byte:08b}"]
            assert not any(flat[shape[-1] :])
            flat = flat[: shape[-1]]
        else:
            code = f"<{math.prod(shape)}{CODES[field['dtype']]}"
            size, flat = struct.calcsize(code), struct.unpack_from(code, data)
        values[field["name"]], data = np.array(flat, object).reshape(shape).tolist(), data[size:]
    return values, data


def side(shard, data, name):
    span = shard["side"].get(name, {"offset": 0, "size": 0})
    found = data[span["offset"] : span["offset"] + span["size"]]
    assert not found or xxhash.xxh3_64_hexdigest(found) == span["hash"]
    return found


def place(inputs, line):
    for input in inputs:
        if line <= input["lines"]:
            return input["path"], line
        line -= input["lines"]
    raise AssertionError("past the last input")


def by_the_docs(folder):
    """Return the fingerprint, and each row's values, origins and images."""
    manifest = manifest_of(folder)
    assert (manifest["format"], manifest["version"]) == ("h5store", 1)
    assert manifest.pop("checksum") == digest(manifest)
    rows = []
    for shard in manifest["shards"]:
        data = (folder / shard["name"]).read_bytes()
        assert (len(data), xxhash.xxh3_64_hexdigest(data)) == (shard["size"], shard["hash"])
        words = [word for (word,) in struct.iter_unpack("<I", side(shard, data, "origins"))]
        counts, lines = words[: shard["rows"]], iter(words[shard["rows"] :])
        rest, identity = memoryview(data)[shard["offset"] :], xxhash.xxh3_64()
        for row in range(shard["rows"]):
            values, after = parsed(manifest["fields"], rest)
            body, rest = bytes(rest[: len(rest) - len(after)]), after[8:]
            checksum = xxhash.xxh3_64_intdigest(body, int(shard["id"], 16) ^ row)
            assert checksum == int.from_bytes(after[:8], "little")
            identity.update(body + bytes(8))
            own = [next(lines) + shard["first_line"] for _ in range(counts[row] if counts else 0)]
            images = []
            if manifest["images"]:
                offset, size, hashed = values.pop("attached")
                attached = io.BytesIO(side(shard, data, "attachments")[offset : offset + size])
                assert xxhash.xxh3_64_intdigest(attached.getvalue()) == hashed
                while head := attached.read(8):
                    images.append(attached.read(int.from_bytes(head, "little")))
            rows.append((values, [place(manifest["inputs"], line) for line in own], images))
        assert identity.hexdigest() == shard["id"]
    fields = [[field["name"], field["dtype"], field["shape"]] for field in manifest["fields"]]
    return digest(
        manifest["layout"], fields, [[s["id"], s["rows"]] for s in manifest["shards"]]
    ), rows


def assert_as_documented(folder):
    store = h5store.open(folder)
    values = [{name: value.tolist() for name, value in row.items()} for row in store]
    rows = [(row, store.origin(n), store.images(n)) for n, row in enumerate(values)]
    assert by_the_docs(folder) == (store.fingerprint, rows)
    store.verify()


@pytest.mark.parametrize("kind", KINDS)
def test_a_reader_written_from_the_docs_agrees(tmp_path, kind):
    records, settings = KINDS[kind]
    store_of(tmp_path / "store", records, **settings)
    assert_as_documented(tmp_path / "store")


def test_the_docs_describe_every_type_of_field(tmp_path):
    fields = {name: (name, (2, 3)) for name in CODES}
    with h5store.Writer(tmp_path, fields, shard_rows=2) as writer:
        writer.add_batch(dict.fromkeys(fields, np.arange(30).reshape(5, 2, 3) % 7 % 2))
    assert_as_documented(tmp_path)
    with h5py.File(min(tmp_path.glob("*.h5"))) as file:
        for name in fields:
            assert file["samples"][name].dtype == name
            assert (file["samples"][1][name] == writer.store[1][name]).all()


def test_the_docs_describe_images(tmp_path):
    fields = (Field(name="value", dtype="int8"), Field(name="attached", dtype="uint64", shape=(3,)))
    schema = Schema(layout="custom", fields=fields, images="embedded")
    images = [[b"one", b"and another"], [], [b"last"]]
    with new_store(Folder(str(tmp_path)), schema, False, shard_samples=2) as writer:
        writer.write(Samples((), {}, images, {"value": column_of([1, 2, 3])}))
    assert [h5store.open(tmp_path).images(row) for row in range(3)] == images
    assert_as_documented(tmp_path)
    shard = manifest_of(tmp_path)["shards"][0]
    flip(tmp_path / shard["name"], shard["side"]["attachments"]["offset"] + 9)
    with pytest.raises(h5store.StoreError, match=f"{shard['name']}, row 0: .* its images"):
        h5store.open(tmp_path).images(0)


def test_h5py_reads_labels_and_masks_that_are_ready_for_a_model(tmp_path):
    store_of(tmp_path / "store", [{"prompt": "ab", "completion": "c"}], seq_len=6)
    with h5py.File(next((tmp_path / "store").glob("*.h5"))) as file:
        assert file["samples"]["input_ids"].tolist() == [[97, 98, 99, 256, 256, 256]]
        assert file["labels"][:].tolist() == [[-100, -100, 99, 256, -100, -100]]
        assert file["attention_mask"][:].tolist() == [[1, 1, 1, 1, 0, 0]]
        assert (file.attrs["format"], file.attrs["version"]) == ("h5store", 1)
        assert json.loads(file.attrs["fields"]) == manifest_of(tmp_path / "store")["fields"]


@pytest.mark.parametrize(
    ("kind", "name", "first"),
    [
        ("preference", "chosen_labels", [-100, 98, 98, 256] + [-100] * 12),
        ("preference", "rejected_attention_mask", [1] * 3 + [0] * 13),
        ("classes", "labels", 1),
        ("seq2seq", "labels", [100, 256, -100, -100]),
    ],
)
def test_h5py_reads_the_plain_datasets_of_other_layouts(tmp_path, kind, name, first):
    store_of(tmp_path / "store", KINDS[kind][0], **KINDS[kind][1])
    with h5py.File(next((tmp_path / "store").glob("*.h5"))) as file:
        assert file[name][0].tolist() == first


def test_compact_leaves_out_only_the_plain_datasets(tmp_path):
    stores = [store_of(tmp_path / str(c), KINDS["concat"][0], compact=c) for c in (False, True)]
    assert stores[0].fingerprint == stores[1].fingerprint
    with h5py.File(next((tmp_path / "True").glob("*.h5"))) as file:
        assert set(file) == {"samples", "origins"}


@pytest.mark.parametrize("packing", ["concat", "best-fit", "none"])
def test_origins_hold_over_several_files_and_tasks(tmp_path, packing):
    small = tmp_path / "a.jsonl"
    small.write_text('{"text": "first"}\n\n{"text": ""}\n{"text": "fourth"}')
    (tmp_path / "b.jsonl").touch()
    files = [small, tmp_path / "b.jsonl", corpus(tmp_path / "c.jsonl")]
    files.append(jsonl(tmp_path / "d.jsonl", ["last"]))
    settings = FAST | {"seq_len": 8192, "packing": packing}
    store = prepare(files, tmp_path / "store", **settings)
    assert store.info()["shards"] >= 4
    lines = {str(file): file.read_text().split("\n") for file in files}
    seen = set()
    for number, row in enumerate(store):
        parts = store.decode(row["input_ids"][: row["length"]]).removesuffix("<eos>").split("<eos>")
        for part, (file, line) in zip(parts, store.origin(number), strict=True):
            assert part in json.loads(lines[file][line - 1])["text"]
            seen.add((file, line))
    assert len(seen) == 2 + 260 + 1


def test_a_moved_or_rebuilt_store_is_the_same_store(tmp_path):
    store = store_of(tmp_path / "first", KINDS["concat"][0])
    ids = store[3]["input_ids"]
    shutil.move(tmp_path / "first", tmp_path / "100% moved")
    moved = h5store.open(tmp_path / "100% moved")
    assert moved.fingerprint == store.fingerprint
    assert (moved[3]["input_ids"] == ids).all()
    assert store_of(tmp_path / "again", KINDS["concat"][0]).fingerprint == store.fingerprint
    assert store_of(tmp_path / "other", KINDS["concat"][0][1:]).fingerprint != store.fingerprint


def test_a_newer_version_is_refused_whatever_else_it_holds(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": "h5store", "version": 3, "new": []}')
    with pytest.raises(h5store.StoreError, match=r"manifest.json has format version 3.*Upgrade"):
        h5store.open(tmp_path)


@pytest.mark.parametrize("version", [0, "2", None])
def test_a_version_that_never_was_is_refused(tmp_path, version):
    numbers(tmp_path, 3)
    rewrite(tmp_path, lambda body: body.update(version=version))
    with pytest.raises(h5store.StoreError, match="no format version"):
        h5store.open(tmp_path)


# A store and a loader state that format 1 wrote. Never make them again: they must keep working.
DATA = Path(__file__).parents[1] / "data"
FINGERPRINT = "560415b32148959a"


def test_a_store_of_the_first_release_opens_whole():
    store = h5store.open(DATA / "store-v1")
    store.verify()
    texts = [json.loads(line)["text"] for line in (DATA / "verses.jsonl").read_bytes().splitlines()]
    ids = [i for row in store for i in row["input_ids"][: row["length"]]]
    assert store.decode(ids) == "".join(f"{text}<eos>" for text in texts if text != 7)
    assert (len(store), store.fingerprint) == (11, FINGERPRINT)
    assert store.origin(5) == [("verses.jsonl", 2), ("verses.jsonl", 4)]
    assert [record["line"] for record in store.rejected()] == [3]


def test_its_state_resumes_in_its_order():
    dataset = HDF5Dataset(DATA / "store-v1", with_index=True)
    loader = RestartableDataLoader(dataset, batch_size=2, shuffle=True, seed=7)
    loader.load_state_dict(json.loads((DATA / "state-v1.json").read_text()))
    assert (loader.epoch, loader.step) == (1, 8)
    rest, following = ([i for b in loader for i in b["index"].tolist()] for _ in range(2))
    assert (rest, following) == ([6, 0, 9, 5, 8, 10, 2], [3, 7, 5, 4, 9, 10, 8, 2, 1, 0, 6])
    assert rest + following == [slow_order.index(position, 11, 7) for position in range(15, 33)]


@pytest.mark.filterwarnings("ignore:.*bad records")
def test_preparing_its_input_today_gives_the_same_store(tmp_path):
    store = prepare(DATA / "verses.jsonl", tmp_path, tokenizer="bytes", seq_len=16, on_error="skip")
    assert store.fingerprint == FINGERPRINT
