import pytest
from made import numbers, store_of

import h5store


def test_paths_and_open_stores_read_as_one_in_their_order(tmp_path):
    parts = [numbers(tmp_path / "a", 5, shard_rows=2), numbers(tmp_path / "b", 3, start=5)]
    both = h5store.open([tmp_path / "a", parts[1]])
    assert [row["value"] for row in both] == list(range(8))
    assert both.fingerprint != h5store.open(parts[::-1]).fingerprint


def test_joined_stores_keep_their_origins_and_must_be_alike(tmp_path):
    first, second = store_of(tmp_path / "a", ["one"]), store_of(tmp_path / "b", ["", "two"])
    assert h5store.open([first, second]).origin(1) == [(str(tmp_path / "b.jsonl"), 2)]
    with pytest.raises(h5store.UsageError, match=r"input_ids\[16\].* and input_ids\[8\]"):
        h5store.open([first, store_of(tmp_path / "c", ["three"], seq_len=8)])
