"""New sources in a saved run: nothing repeats, nothing is missed, and nothing removed returns."""

import json
from collections import Counter
from pathlib import Path

import pytest
from made import documents_of, numbers, store_of

import h5store
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader, ResumableSampler
from h5store.preprocess import prepare

TEXTS = [f"text {number} " + "x" * (number % 7) for number in range(40)]


def state_of(dataset, steps=1, **order):
    sampler = ResumableSampler(dataset, 2, **order)
    sampler.seek(steps)
    return sampler.state_dict()


def resume(state, sources, weights=None, **options):
    sampler = ResumableSampler(Mixture(sources, weights, allow_change=True, **options), 2)
    sampler.load_state_dict(state)
    return sampler


def prepared(folder, texts=TEXTS):
    """Each version of the store comes from the same path."""
    source = folder.parent / "texts.jsonl"
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return HDF5Dataset(prepare(source, folder, tokenizer="bytes", workers=1))


def copied(dataset, folder, **settings):
    return HDF5Dataset(prepare(dataset.store, folder, workers=1, **settings))


@pytest.fixture
def docs(tmp_path):
    return prepared(tmp_path / "docs")


def test_a_source_that_repeats_what_was_read_is_refused_unless_that_is_asked_for(docs, tmp_path):
    rows = HDF5Dataset(store_of(tmp_path / "rows", ["abcdefghijklmno"] * 8))
    short, long = docs.where("tokens <= 11"), docs.where("tokens > 11")
    for old, new in [
        (rows, HDF5Dataset(rows.store, seq_len=32)),
        (rows, rows[:5]),
        (short.pack(8), docs.pack(16)),
    ]:
        state = state_of(Mixture({"old": old}))
        with pytest.raises(h5store.StateError, match="'new' is new, and shares documents"):
            resume(state, {"new": new})
        assert resume(state, {"new": new}, allow_repeats=True).step == 1
    for old, new in [(short.pack(8), long.pack(16)), (rows[:4], rows[4:]), (docs, docs[2:])]:
        assert resume(state_of(Mixture({"old": old})), {"new": new}).step == 1


@pytest.mark.parametrize("are_large", [False, True])
def test_the_documents_of_an_edited_file_do_not_repeat(docs, tmp_path, monkeypatch, are_large):
    if are_large:
        monkeypatch.setattr("h5store.loading.checks._ALWAYS_COMPARED", 0)
    edited, sampler = prepared(tmp_path / "v2", ["one more", *TEXTS]), ResumableSampler(docs, 2)
    sampler.seek(1)
    state, weights = sampler.state_dict(), {"old": 0, "new": 1}
    with pytest.raises(h5store.StateError, match="shares documents with 'old'"):
        resume(state, {"old": docs, "new": edited.pack(16)}, weights)
    rest = edited.difference(sampler.seen())
    assert resume(state, {"old": docs, "new": rest.pack(16)}, weights).step == 1
    with pytest.raises(h5store.StateError, match="shares documents with 'old'"):
        resume(state, {"old": docs, "new": rest})


def test_other_files_are_compared_by_their_documents_and_may_share_a_few(tmp_path):
    def made(name, numbers):
        texts = [f"text {number}" for number in numbers]
        return HDF5Dataset(store_of(tmp_path / name, texts, seq_len=None))

    old = made("old", range(100, 400))
    state = state_of(Mixture({"old": old}))
    assert resume(state, {"old": old, "new": made("few", range(398, 700))}).step == 1
    with pytest.raises(h5store.StateError, match="shares documents with 'old'"):
        resume(state, {"old": old, "new": made("many", range(380, 700))})


def test_what_an_old_source_is_still_to_give_counts_too_also_in_a_copy(docs, tmp_path):
    state, later = state_of(Mixture({"old": docs})), copied(docs, tmp_path / "copy", shuffle=1)
    later = later.select([n for n in range(40) if later.origin(n)[0][1] > 2])
    with pytest.raises(h5store.StateError, match="shares documents with 'old'"):
        resume(state, {"old": docs, "new": later})
    assert resume(state, {"old": docs, "new": later}, {"old": 0, "new": 1}).step == 1


@pytest.mark.parametrize("passes", [None, {"old": 2, "new": 1}])
@pytest.mark.parametrize("steps", [0, 9, 33, 37 * 2 + 5])
def test_a_store_that_joins_in_mid_epoch_ends_that_epoch_with_the_others(tmp_path, passes, steps):
    sources = {"old": numbers(tmp_path / "old", 74), "new": numbers(tmp_path / "new", 31, 1000)}
    old_epochs = passes and {"old": 2}
    before = RestartableDataLoader(Mixture({"old": sources["old"]}, epochs=old_epochs), 2, True)
    before.seek(steps)
    this_epoch = [step for step in range(steps) if step // len(before) == before.epoch]
    seen = [sample["row"] for step in this_epoch for sample in before.trace(step)]

    def loader_at(state):
        loader = RestartableDataLoader(Mixture(sources, allow_change=True, epochs=passes), 1, True)
        loader.load_state_dict(state)
        return loader

    after = loader_at(before.state_dict())
    seen += next(iter(after))["value"].tolist()
    again = loader_at(after.state_dict())
    rest = [batch["value"].item() for batch in again]
    assert rest == [batch["value"].item() for batch in after]
    wanted = Counter([*range(74)] * (2 if passes else 1) + [*range(1000, 1031)])
    assert Counter(seen + rest) == wanted
    assert Counter(batch["value"].item() for batch in again) == wanted


def test_a_new_schedule_entry_behind_the_cursor_is_refused():
    sources, weights = {"a": range(50), "b": range(50)}, {"a": 1, "b": 1}
    state = state_of(Mixture(sources, weights), steps=10)
    with pytest.raises(h5store.StateError, match="new entry at 8, and the run is at 20"):
        resume(state, sources, weights, schedule={8: {"a": 1}})
    assert resume(state, sources, weights, schedule={20: {"a": 1}}).step == 10
    planned = state_of(Mixture(sources, weights, schedule={8: {"a": 1}}), steps=10)
    assert resume(planned, sources, weights, schedule={8: {"b": 1}}).step == 10


def test_a_removed_document_does_not_come_back_through_another_store(docs, tmp_path):
    other = HDF5Dataset(store_of(tmp_path / "other", ["other"] * 4, seq_len=None))
    gone = docs.origin(30)
    state = state_of(Mixture({"old": (docs + other).without(gone)}), steps=0)
    for new in [
        docs,
        docs.pack(16),
        copied(docs, tmp_path / "shuffled", shuffle=1),
        copied(docs, tmp_path / "rows", seq_len=16, packing="best-fit"),
    ]:
        with pytest.raises(h5store.StateError, match=r"1 of the documents that .* removed.*, 31\)"):
            resume(state, {"new": new})
        resume(state, {"new": new.without(gone)})
    resume(state, {"new": docs[:30]})
    resume(state, {"new": other})


def test_a_run_remembers_what_it_removed_after_the_source_has_left(docs, tmp_path):
    other = HDF5Dataset(store_of(tmp_path / "other", ["other"] * 4, seq_len=None))
    state = state_of(Mixture({"old": docs.without(docs.origin(30))}))
    later = resume(state, {"other": other})
    next(iter(later))
    with pytest.raises(h5store.StateError, match="that the run removed"):
        resume(later.state_dict(), {"other": other, "new": docs[20:]})


def test_after_a_line_has_gone_a_repeated_call_cannot_blank_the_next_document(docs, tmp_path):
    [(file, line)] = gone = docs.origin(30)
    state = state_of(Mixture({"old": docs.without(gone)}))
    again = prepared(tmp_path / "again", TEXTS[1:])
    with pytest.raises(h5store.StateError, match="line 31 is no longer the document"):
        resume(state, {"new": again.without(gone)})
    with pytest.raises(h5store.StateError, match=r"that the run removed.*, 30\)"):
        resume(state, {"new": again})
    resume(state, {"new": again.without([(file, line - 1)])})
    with pytest.raises(h5store.StateError, match="rows cannot be compared"):
        resume(state, {"new": copied(again, tmp_path / "rows", seq_len=16)})
    resume(state, {"new": prepared(tmp_path / "mended", TEXTS[:30] + TEXTS[31:])})


def test_of_many_removed_documents_the_state_keeps_the_expression(tmp_path):
    ids, columns = [[1 + n % 200, n // 200] for n in range(9000)], {"score": [0, 1] * 4500}
    docs = HDF5Dataset(documents_of(tmp_path / "docs", ids, columns=columns))
    state = state_of(Mixture({"old": docs[:10].without("score == 0")}))
    assert len(json.dumps(state)) < 2000
    with pytest.raises(h5store.StateError, match="4,495 of the documents that the run removed"):
        resume(state, {"new": docs[10:]})
    resume(state, {"new": docs[10:].where("score > 0")})
    resume(state, {"new": docs[10:].without("score < 1")})


def test_a_state_of_version_2_holds_a_new_source_to_its_calls():
    data = Path(__file__).parents[1] / "data"
    state, docs = json.loads((data / "state-v2.json").read_text()), HDF5Dataset(data / "store-v2")
    both = HDF5Dataset([data / "store-v2", data / "store-v2-compressed"])
    sources = {"old": docs.without(docs.origin(1)), "new": both}
    with pytest.raises(h5store.UsageError, match="missed a part of new"):
        resume(state, sources)
    with pytest.raises(h5store.StateError, match="lacks its calls of without"):
        resume(state, sources | {"old": docs})


@pytest.mark.parametrize("settings", [None, {}, {"seq_len": 32}])
def test_a_document_that_only_one_source_blanks_is_refused_at_the_start(docs, tmp_path, settings):
    other = docs if settings is None else copied(docs, tmp_path / "copy", **settings)
    blanked = docs.without(docs.origin(3))
    first = blanked.pack(32) if settings else blanked
    with pytest.raises(h5store.UsageError, match=r"missed a part of b: .*texts.jsonl', 4\)"):
        ResumableSampler(Mixture({"a": first, "b": other}), 2)
    ResumableSampler(Mixture({"a": first, "b": other}, {"a": 1, "b": 0}), 2)
    ResumableSampler(Mixture({"a": first, "b": other}).without(docs.origin(3)), 2)
    if not settings:
        with pytest.raises(h5store.UsageError, match="missed a part of the dataset"):
            ResumableSampler(blanked + other, 2)
        assert len(ResumableSampler(blanked[:20] + other[20:], 2)) == 20
