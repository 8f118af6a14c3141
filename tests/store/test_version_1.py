"""A store and a loader state that format 1 wrote. Never make them again: they must keep working."""

import json
from pathlib import Path

import pytest
import slow_order

import h5store
from h5store.loaders import HDF5Dataset, RestartableDataLoader
from h5store.preprocess import prepare

DATA = Path(__file__).parents[1] / "data"
FINGERPRINT = "560415b32148959a"


def test_the_store_opens_whole():
    store = h5store.open(DATA / "store-v1")
    store.verify()
    texts = [json.loads(line)["text"] for line in (DATA / "verses.jsonl").read_bytes().splitlines()]
    ids = [i for row in store for i in row["input_ids"][: row["length"]]]
    assert store.decode(ids) == "".join(f"{text}<eos>" for text in texts if text != 7)
    assert (len(store), store.fingerprint) == (11, FINGERPRINT)
    assert store.origin(5) == [("verses.jsonl", 2), ("verses.jsonl", 4)]
    assert [record["line"] for record in store.rejected()] == [3]


def test_the_state_resumes_in_its_order():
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
