"""`Writer` stores fields of one shape as rows, and those of varying length as documents."""

import os
import resource

import numpy as np
import pytest
from faults import break_locks, contents, forked
from hypothesis import given, settings
from hypothesis import strategies as st
from made import numbers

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
        {"a": ("int8", (3, None))},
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


VARYING = {"audio": ("float32", (None,)), "boxes": ("int16", (None, 4)), "label": ("int8", ())}


def samples(count, label=1):
    return [
        {
            "audio": np.arange(n * 3, dtype=np.float32) / 2,
            "boxes": np.full((n % 3, 4), -n, np.int16),
            "label": np.int8(label),
        }
        for n in range(count)
    ]


def written(folder, given, together=False):
    with h5store.Writer(folder, VARYING, shard_rows=4) as writer:
        if together:
            writer.add_batch(
                {name: [sample[name].tolist() for sample in given] for name in VARYING}
            )
        else:
            for sample in given:
                writer.add(sample)
    return writer.store


def test_samples_come_back_in_their_own_lengths_and_types(tmp_path):
    store = written(tmp_path, samples(9))
    assert (store.info()["format_version"], store.shards.sizes.tolist()) == (2, [4, 4, 1])
    for sample, wanted in zip(store, samples(9), strict=True):
        assert sample.keys() == wanted.keys()
        for name, values in wanted.items():
            np.testing.assert_array_equal(sample[name], values, strict=True)
    assert store.origin(0) == []
    store.verify()


def test_the_fingerprint_follows_the_values_and_not_the_calls(tmp_path):
    store = written(tmp_path / "a", samples(9))
    written(tmp_path / "b", samples(9), together=True)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert store.fingerprint != written(tmp_path / "c", samples(9, label=2)).fingerprint


def test_the_same_bytes_in_another_type_or_shape_have_another_fingerprint(tmp_path):
    fingerprints = set()
    for number, (dtype, shape) in enumerate([("int8", (2,)), ("uint8", (2,)), ("int8", (2, 1))]):
        with h5store.Writer(tmp_path / f"{number}", {"x": (dtype, (None, *shape))}) as writer:
            writer.add({"x": np.ones((3, *shape))})
        fingerprints.add(writer.store.fingerprint)
    assert len(fingerprints) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[1, 2, 3]]}, r"boxes has the shape \(1, 3\), not \(None, 4\)"),
        ({"audio": 1.0}, r"audio has the shape \(\), not \(None,\)"),
        ({"boxes": [[1, 2, 3, 40_000]]}, "boxes holds 40000, which int16 cannot"),
        ({"audio": ["a"]}, "not numbers"),
    ],
)
def test_a_varying_value_that_does_not_fit_is_refused_and_nothing_is_left(
    tmp_path, change, message
):
    with pytest.raises(h5store.DataError, match=f"sample 5: .*{message}"):
        written(tmp_path, [*samples(5), samples(1)[0] | change])
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("size", [100_000, 5_000_000])  # the shard fails, or already its spool
def test_a_full_disk_is_an_error_and_leaves_nothing(tmp_path, size):
    def write():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_001, resource.RLIM_INFINITY))
        written(tmp_path, [samples(1)[0] | {"audio": np.ones(size, np.float32)}])

    error = forked(write)
    assert isinstance(error, h5store.StoreError) and "Make room" in str(error)
    assert contents(tmp_path) == {}
