"""Stores as the input of `prepare`."""

import numpy as np
import pytest
from faults import contents, corpus, stamps
from made import GPT2, documents, jsonl, pretrained, store_of, summary

from h5store import DataError, UsageError
from h5store.interop.token_files.exporting import export_tokens
from h5store.numpy import Dataset
from h5store.preprocess import prepare

pytestmark = pytest.mark.filterwarnings("ignore::h5store.preprocess.api.SummaryWarning")


def scored(folder, numbers, **options):
    records = [{"text": f"text {n}", "id": n, "lang": "de" if n % 2 else "en"} for n in numbers]
    options = {"seq_len": None, "keep_columns": ["id", "lang"]} | options
    return store_of(folder, records, **options)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return scored(tmp_path_factory.mktemp("stores") / "a", range(20))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("corpus") / "in.jsonl")


def test_a_filter_over_two_stores_keeps_columns_and_the_first_origins(store, tmp_path):
    other = scored(tmp_path / "b", range(20, 30), keep_columns=["id"])
    where = "(lang == 'de' and tokens > 7 and id < 15) or id == 22"
    chosen = prepare([store.path, other.path], tmp_path / "chosen", where=where)
    assert [(one["id"], one["lang"]) for one in chosen] == [(11, "de"), (13, "de"), (22, None)]
    assert summary(chosen)["dropped"] == {"left out by --where": 27}
    again = prepare(chosen, tmp_path / "again", keep_columns=["lang"], where="id > 11")
    assert "id" not in again[0] and again.decode(again[1]["input_ids"]) == "text 22<eos>"
    assert again.origin(0) + again.origin(1) == store.origin(13) + other.origin(2)


def test_copies_equal_what_the_files_give(source, tmp_path):
    whole = prepare(source, tmp_path / "whole", tokenizer="bytes")
    rows = prepare(source, tmp_path / "rows", tokenizer="bytes", seq_len=700)
    assert whole.info()["shards"] == 3
    assert prepare(whole, tmp_path / "small", compress=True).fingerprint == whole.fingerprint
    packed = prepare(whole, tmp_path / "packed", seq_len=700)
    assert packed.fingerprint == rows.fingerprint and packed.origin(-1) == rows.origin(-1)
    unpacked = prepare(rows, tmp_path / "unpacked")
    assert unpacked.fingerprint == whole.fingerprint
    assert [unpacked.origin(n) for n in range(260)] == [whole.origin(n) for n in range(260)]
    mixed = prepare(whole, tmp_path / "mixed", shuffle=0)
    lines = [mixed.origin(n)[0][1] for n in range(260)]
    assert sorted(lines) == list(range(1, 261)) and max(lines[:20]) > 200  # across the shards


@pytest.mark.parametrize("block", [1, 16, 1000])
def test_concat_rows_give_back_documents_that_span_blocks(tmp_path, monkeypatch, block):
    monkeypatch.setattr("h5store.preprocess.documents.from_stores._BLOCK_TOKENS", block)
    rows = store_of(tmp_path / "rows", ["a" * size for size in (7, 40, 1, 2, 15, 30)], seq_len=8)
    whole = prepare(rows, tmp_path / "whole")
    assert [one["input_ids"].tolist() for one in whole] == documents(rows)
    assert [whole.origin(n)[0][1] for n in range(6)] == [1, 2, 3, 4, 5, 6]


def test_the_tokenizer_is_carried_over_and_truncation_still_knows_its_eos(tmp_path):
    options = {"tokenizer": pretrained(GPT2), "fast_tokenizer": False}
    source, cut = (
        jsonl(tmp_path / "in.jsonl", ["one two three four", "five"]),
        {"packing": "none", "overlong": "truncate"},
    )
    rows = prepare(source, tmp_path / "rows", seq_len=4, **options)
    later = prepare(rows, tmp_path / "later", seq_len=3, **cut)
    direct = prepare(source, tmp_path / "direct", seq_len=3, **cut, **options)
    assert later.fingerprint == direct.fingerprint
    assert later.decode(later[0]["input_ids"]) == "one two three"


@pytest.mark.filterwarnings("ignore:The export has no columns")
def test_another_programs_tokens_name_their_own_file_as_origin(tmp_path, store):
    export_tokens(store.path, tmp_path / "megatron", to="megatron")
    index = str(tmp_path / "megatron" / "tokens.idx")
    copied = prepare(index, tmp_path / "copied", tokenizer="bytes")
    assert copied.fingerprint == store.fingerprint and copied.origin(4) == [(index, 5)]


def test_splits_keep_the_turns_of_a_chat_together(tmp_path):
    def chat(number):
        said = [("user", f"Hi {number}"), ("assistant", "Hello")] * 3
        return {"messages": [{"role": role, "content": text} for role, text in said]}

    turns = store_of(tmp_path / "turns", map(chat, range(30)), seq_len=None, per_turn=True)
    splits = prepare(turns, tmp_path / "splits", splits={"train": 0.5, "val": 0.5})
    lines = [[one.origin(n)[0][1] for n in range(len(one))] for one in splits.values()]
    assert sorted(lines[0] + lines[1]) == np.repeat(range(1, 31), 3).tolist()
    assert not set(lines[0]) & set(lines[1])


def test_parts_and_reruns_work_as_they_do_for_files(source, tmp_path):
    whole, out = prepare(source, tmp_path / "whole", tokenizer="bytes"), tmp_path / "out"
    assert prepare(whole, out, compress=True, part="1/2") is None
    prepare(whole, out, compress=True, part="0/2")
    prepare(whole, tmp_path / "once", compress=True, workers=1)
    before = stamps(out)
    prepare(whole.path, out, compress=True)
    assert stamps(out) == before and contents(out) == contents(tmp_path / "once")


def test_a_store_whose_columns_alone_have_changed_is_another_input(tmp_path):
    prepare(scored(tmp_path / "a", range(4)), tmp_path / "out")
    changed = scored(tmp_path / "a", range(4), keep_columns=["id"], overwrite=True)
    with pytest.raises(UsageError, match="input_store has changed"):
        prepare(changed, tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "kind", "said"),
    [
        ({"where": "score > 1"}, UsageError, "no column 'score'. Its columns are: id, lang."),
        ({"keep_columns": "idd"}, UsageError, r"did you mean id\?"),
        ({"where": "lang > 1"}, UsageError, "Cannot filter by 'lang > 1'"),
        ({"where": "id > 99"}, DataError, "No document was kept.* 20 left out by --where"),
        ({"tokenizer": GPT2}, UsageError, "leave --tokenizer out"),
        ({"per_turn": True}, UsageError, "--per-turn is for records"),
        ({"record_fn": dict}, UsageError, "--record-fn is for records"),
        ({"seq_len": 8, "compress": True}, UsageError, r"dataset\.pack\(8\)"),
    ],
)
def test_what_cannot_be_done_to_a_store_is_refused(store, tmp_path, options, kind, said):
    with pytest.raises(kind, match=said):
        prepare(store.path, tmp_path / "out", **options)
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_other_inputs_are_refused_with_what_to_do(store, source, tmp_path):
    padded = store_of(tmp_path / "padded", ["a"], packing="none")
    for inputs, out, options, said in [
        (store.path, store.path, {"overwrite": True}, "is an input and an output"),
        ([source, store.path], tmp_path / "out", {}, "is a store and .* is not"),
        (Dataset(store).without("id == 1").store, tmp_path / "out", {}, "only blanks"),
        (padded.path, tmp_path / "out", {}, "holds finished rows"),
        (source, tmp_path / "out", {"tokenizer": "bytes", "where": "id"}, "--keep-columns first"),
    ]:
        with pytest.raises(UsageError, match=said):
            prepare(inputs, out, **options)


def test_a_view_is_refused_with_what_to_pass_instead(tmp_path):
    view = Dataset(store_of(tmp_path / "docs", ["a", "b"], seq_len=None))[:1]
    with pytest.raises(UsageError, match="Pass its store"):
        prepare(view, tmp_path / "out")
