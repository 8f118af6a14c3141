import os
import pickle
import resource

import numpy as np
import pytest
from faults import break_locks, contents, forked
from hypothesis import given, settings
from hypothesis import strategies as st
from made import numbers, store_of

import h5store

FIELDS = {"value": ("uint8", (2,))}


def values(store):
    return [row["value"].tolist() for row in store]


@settings(max_examples=12)
@given(st.lists(st.integers(0, 7), min_size=1, max_size=5).filter(any), st.integers(1, 9))
def test_how_samples_are_batched_changes_no_byte(tmp_path_factory, sizes, shard_rows):
    whole, parts = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("parts")
    numbers(whole, sum(sizes), shard_rows=shard_rows)
    with h5store.Writer(parts, {"value": ("int64", ())}, shard_rows=shard_rows) as writer:
        for batch in np.split(np.arange(sum(sizes)), np.cumsum(sizes)):
            writer.add_batch({"value": batch})
    assert values(writer.store) == list(range(sum(sizes)))
    assert contents(parts) == contents(whole)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"value": [1, 256]}, "holds 256, which uint8 cannot"),
        ({"value": [1, -1]}, "holds -1"),
        ({"value": [1, 0.5]}, "holds 0.5"),
        ({"value": [1, np.nan]}, "holds nan"),
        ({"value": [1]}, r"shape \(1,\), not \(2,\)"),
        ({"value": ["a", "b"]}, "not numbers"),
        ({"other": [1, 2]}, "its fields are"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_and_nothing_is_left(tmp_path, sample, message):
    refused = pytest.raises(h5store.DataError, match=f"sample 1: .*{message}")
    with refused, h5store.Writer(tmp_path, FIELDS, shard_rows=1) as writer:
        writer.add({"value": [1, 2]})
        writer.add(sample)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"checksum": ("int8", ())},
        {"a b": ("int8", ())},
        {"a": ("object", ())},
        {"a": ("int8", (0,))},
        {"a": ("int8", (2**20, 2**20))},
        {"a": "int8"},
    ],
)
def test_fields_that_cannot_be_stored_are_refused(tmp_path, fields):
    with pytest.raises(h5store.UsageError):
        h5store.Writer(tmp_path, fields)


def test_an_empty_store_is_refused(tmp_path):
    with pytest.raises(h5store.DataError, match="No sample"), h5store.Writer(tmp_path, FIELDS):
        pass


def test_a_store_is_replaced_only_with_overwrite_and_only_by_a_whole_one(tmp_path):
    numbers(tmp_path, 4, shard_rows=2)
    before = contents(tmp_path)
    with pytest.raises(h5store.StoreError, match="already holds a store"):
        numbers(tmp_path, 1)
    writer = h5store.Writer(tmp_path, {"value": ("int64", ())}, shard_rows=2, overwrite=True)
    with pytest.raises(KeyboardInterrupt), writer:
        writer.add_batch({"value": [0, 1, 7, 8, 9]})  # its first shard is also the old store's
        raise KeyboardInterrupt
    assert contents(tmp_path) == before
    with writer:
        writer.add({"value": 5})
    assert values(h5store.open(tmp_path)) == [5]
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("start", [0, 100])
def test_a_writer_that_is_overtaken_without_locks_harms_nothing(tmp_path, monkeypatch, start):
    break_locks(monkeypatch)
    writer = h5store.Writer(tmp_path, {"value": ("int64", ())}, shard_rows=2)
    with pytest.raises(h5store.StoreError, match="taken over"), writer:
        writer.add_batch({"value": [0, 1, 2, 3]})
        numbers(tmp_path, 3, start, shard_rows=2)
        writer.add_batch({"value": [4, 5]})
    assert values(h5store.open(tmp_path)) == [start, start + 1, start + 2]
    assert len(os.listdir(tmp_path)) == 3


def test_no_store_is_finished_after_a_failed_write_that_the_caller_ignored(tmp_path):
    def write():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with h5store.Writer(tmp_path, {"value": ("uint8", (1000,))}) as writer:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_001, limits[1]))
            with pytest.raises(h5store.StoreError):
                writer.add_batch({"value": np.ones((20_000, 1000), "u1")})
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            writer.add({"value": np.zeros(1000, "u1")})

    assert isinstance(forked(write), h5store.StoreError)
    assert contents(tmp_path) == {}


def test_several_stores_read_as_one(tmp_path):
    parts = [numbers(tmp_path / "a", 5, shard_rows=2), numbers(tmp_path / "b", 3, start=5)]
    both = h5store.open([tmp_path / "a", parts[1]])
    assert values(both) == values(pickle.loads(pickle.dumps(both))) == list(range(8))
    assert both[-1]["value"] == 7
    assert both.fingerprint != h5store.open(parts[::-1]).fingerprint
    with pytest.raises(IndexError, match="Index 8 is out of range for 8"):
        both[8]


def test_joined_stores_keep_their_origins_and_must_be_alike(tmp_path):
    first, second = store_of(tmp_path / "a", ["one"]), store_of(tmp_path / "b", ["", "two"])
    assert h5store.open([first, second]).origin(1) == [(str(tmp_path / "b.jsonl"), 2)]
    with pytest.raises(h5store.UsageError, match=r"input_ids\[16\].* and input_ids\[8\]"):
        h5store.open([first, store_of(tmp_path / "c", ["three"], seq_len=8)])


@pytest.mark.parametrize("seq_len", [2, 5, 32, 500])
def test_another_seq_len_gives_the_rows_of_preparing_with_it(tmp_path, seq_len):
    texts = [f"{n}" * n for n in range(1, 15)]
    prepared = store_of(tmp_path / "a", texts, seq_len=seq_len)
    cut = h5store.open(store_of(tmp_path / "b", texts), seq_len=seq_len)
    assert len(cut) == len(prepared)
    for row in range(len(cut)):
        np.testing.assert_equal(cut[row], prepared[row])
        assert [line for _, line in cut.origin(row)] == [line for _, line in prepared.origin(row)]
