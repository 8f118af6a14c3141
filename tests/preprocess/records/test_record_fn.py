"""A record function is called more than once, anywhere, so it may not depend on earlier calls."""

import itertools
import random

import pytest
from faults import corpus
from made import summary

from h5store import UsageError
from h5store.preprocess import prepare

pytestmark = pytest.mark.filterwarnings("ignore::h5store.preprocess.api.SummaryWarning")
RECORDS = [{"text": f"text {number}"} for number in range(200)]


def unseen():
    seen = set()

    def keep(record):
        if record["text"] in seen:
            return None
        seen.add(record["text"])
        return record

    return keep


def first_hundred():
    calls = itertools.count()
    return lambda record: record if next(calls) < 100 else None


@pytest.mark.parametrize("make", [unseen, first_hundred])
def test_a_function_that_remembers_is_refused(tmp_path, make):
    with pytest.raises(UsageError, match="as a list or a generator"):
        prepare(RECORDS, tmp_path / "s", tokenizer="bytes", record_fn=make())
    assert len(prepare(filter(unseen(), RECORDS), tmp_path / "s", tokenizer="bytes")) == 200


def test_a_function_with_its_own_chance_is_refused(tmp_path):
    chance = random.Random(0)

    def some(record):
        return record if chance.random() < 0.1 else None

    with pytest.raises(UsageError, match="give it an argument rng"):
        prepare(RECORDS, tmp_path / "s", tokenizer="bytes", record_fn=some)


def test_rng_and_origin_go_by_the_line_in_every_task(tmp_path):
    def place(record, origin, rng):
        return f"{origin[0]}:{origin[1]}:{rng.integers(10**9)}"

    source = corpus(tmp_path / "in.jsonl")
    store = prepare(source, tmp_path / "a", tokenizer="bytes", record_fn=place, workers=1)
    said = [store.decode(one["input_ids"][:-1]).split(":") for one in store]
    assert store.info()["shards"] == 3 and summary(store)["warnings"] == []
    assert [(name, int(line)) for name, line, _ in said] == [
        (str(source), n) for n in range(1, 261)
    ]
    assert len({number for *_, number in said}) == 260
    for part in ("1/2", "0/2"):
        other = prepare(source, tmp_path / "b", tokenizer="bytes", record_fn=place, part=part)
    assert other.fingerprint == store.fingerprint


def test_an_argument_with_a_default_is_left_alone(tmp_path):
    store = prepare(RECORDS, tmp_path, tokenizer="bytes", record_fn=lambda _, origin="web": origin)
    assert store.decode(store[0]["input_ids"]) == "web<eos>"


@pytest.mark.parametrize("part", [None, "0/2"])
def test_a_rerun_notices_what_the_function_reads(tmp_path, part):
    endings = {}

    def looked_up(record, origin):
        return record["text"] + endings.get(origin[1], "")

    source = corpus(tmp_path / "in.jsonl")
    options = {"tokenizer": "bytes", "record_fn": looked_up, "workers": 1}
    for _ in range(2):
        prepare(source, tmp_path / "s", part=part, **options)
    endings[70] = "new"
    if part is None:
        with pytest.raises(UsageError, match="what the record function gives has changed"):
            prepare(source, tmp_path / "s", **options)
    store = prepare(source, tmp_path / "s", overwrite=part is None, **options)
    assert store.decode(store[69]["input_ids"]).endswith("new<eos>")
