"""A long list of shards is parsed lazily, and means what it would mean if parsed whole."""

import json
import pickle

import pytest
from made import documents_of, numbers

import h5store
from h5store.format import manifest
from h5store.format.manifest import LazyLines
from h5store.hashing import canonical, digest, digest_in_parts, digest_with_list


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "_LAZY_BYTES", 500)
    monkeypatch.setattr(manifest, "_BLOCK_LINES", 5)
    numbers(tmp_path, 50, shard_rows=4)
    return tmp_path / "manifest.json"


def test_any_layout_of_the_json_gives_the_same_store(path):
    lazy = pickle.loads(pickle.dumps(h5store.open(path.parent)))
    assert manifest.dump(lazy.manifest) == path.read_bytes()
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True))
    whole = h5store.open(path.parent)
    assert isinstance(lazy.manifest.shards, LazyLines) and isinstance(whole.manifest.shards, tuple)
    assert (lazy.info(), lazy.manifest) == (whole.info(), whole.manifest)
    assert [row["value"] for row in h5store.open([lazy, whole])] == [*range(50)] * 2
    lazy.verify()


def test_a_change_to_any_byte_is_noticed_or_means_nothing(path):
    data, wanted = path.read_bytes(), h5store.open(path.parent).manifest
    for at in range(0, len(data), 3):
        changed = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        try:
            assert manifest.load(changed, "manifest.json") == wanted
        except h5store.StoreError as error:
            assert "manifest.json" in str(error)


def test_a_strangers_entry_is_checked_before_it_is_used(path):
    found = h5store.open(path.parent).manifest
    shards = list(found.shards)
    shards[5] = shards[5].model_copy(update={"name": "../../secret.h5"})
    path.write_bytes(manifest.dump(found.model_copy(update={"shards": shards})))
    body = json.loads(path.read_text())
    assert body.pop("checksum") == digest(body)
    store = h5store.open(path.parent)
    for use in (lambda: store[20], store.verify):
        with pytest.raises(h5store.StoreError, match=r"manifest\.json is damaged: name="):
            use()


def with_lines(path, change):
    """Write the manifest with a shard to a line, and a checksum over those lines as they are."""
    body = json.loads(path.read_text())
    del body["checksum"]
    shards = [change(number, shard) for number, shard in enumerate(body.pop("shards"))]
    lines = [json.dumps(shard, separators=(",", ":")) for shard in shards]
    text = canonical([body | {"shards": "here"}]).replace(
        b'"here"', f"[{','.join(lines)}]".encode()
    )
    head = json.dumps(body | {"checksum": digest_in_parts([text])})[:-1]
    path.write_text(head + ',\n "shards": [\n' + ",\n".join(lines) + "\n]}\n")


@pytest.mark.parametrize("shift", range(9))
def test_the_counts_of_a_long_list_do_not_depend_on_the_order_of_keys(path, shift):
    right = documents_of(path.parent, [[1] * size for size in range(1, 9)], shard_tokens=3)
    with_lines(path, lambda _, shard: dict([*shard.items()][shift:] + [*shard.items()][:shift]))
    store = h5store.open(path.parent)
    assert isinstance(store.manifest.shards, LazyLines) and store.info() == right.info()
    assert store.token_shards.sizes.tolist() == [3, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("key", ["id", "rows", "tokens", "size"])
def test_a_count_that_one_line_of_a_long_list_lacks_is_an_error(path, key):
    with_lines(path, lambda number, shard: shard | {key: None} if number == 7 else shard)
    with pytest.raises(h5store.StoreError, match=rf"manifest\.json is damaged: {key}="):
        h5store.open(path.parent).info()


@pytest.mark.parametrize("count", [0, 1, 1024, 2500])
def test_a_list_that_is_hashed_in_parts_has_its_usual_digest(count):
    items = [["é", number] for number in range(count)]
    assert digest_with_list(["text", [1]], iter(items)) == digest("text", [1], items)
