"""A damaged store, or a stranger's, gives the right data or an error that names the file."""

import json
import os
import random
import shutil

import numpy as np
import pytest
import xxhash
from faults import contents, flip, manifest_of, rewrite
from made import numbers, store_of

import h5store
from h5store import StoreError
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


def everything(folder):
    store = h5store.open(folder)
    rows = [(row["input_ids"].tolist(), store.origin(n)) for n, row in enumerate(store)]
    return store.fingerprint, rows, list(store.rejected())


def test_a_flipped_bit_in_any_byte_of_a_record_names_the_shard_and_the_row(three):
    offset = manifest_of(three[1].parent)["shards"][1]["offset"]
    for byte in range(16):
        flip(three[1], offset + 2 * 16 + byte, byte % 8)
        store = h5store.open(three[1].parent)
        assert store[5]["value"] == 5
        with pytest.raises(StoreError, match=f"{three[1].name}, row 2: the checksum is wrong"):
            store[6]
        flip(three[1], offset + 2 * 16 + byte, byte % 8)


@pytest.mark.parametrize("pattern", ["shard-*", "rejected-*", "manifest.json"])
def test_a_flipped_bit_anywhere_gives_the_right_data_or_names_the_file(folder, pattern):
    [path], right, rng = folder.glob(pattern), everything(folder), random.Random(0)
    for _ in range(150):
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
def test_a_shard_that_is_not_the_manifests_is_named(three, tmp_path, fault, cached):
    data = three[1].read_bytes()
    three[1].unlink()
    other = {"cut": data[:-1], "grown": data + b"x", "swapped": three[2].read_bytes()}
    if fault in other:
        three[1].write_bytes(other[fault])
    elif fault != "missing":
        (os.mkfifo if fault == "pipe" else os.mkdir)(three[1])
    store = h5store.open(three[1].parent, cache_dir=tmp_path / "cache" if cached else None)
    assert [store[n]["value"] for n in (3, 8)] == [3, 8]
    for attempt in (lambda: store[4], store.verify):
        with pytest.raises(StoreError, match=three[1].name):
            attempt()


def test_a_shard_that_is_cut_while_it_is_open_is_named(three):
    store = h5store.open(three[0].parent)
    store[0]
    os.truncate(three[0], 100)
    with pytest.raises(StoreError, match=f"{three[0].name} was cut short"):
        store[1]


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
