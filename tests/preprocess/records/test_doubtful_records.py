"""Records that could be read in a wrong way without anyone noticing."""

import json

import datasets
import pytest
from made import documents, store_of, summary, targets

import h5store
from h5store.preprocess import prepare

ASKED, ANSWERED = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
MASKED = {"input_ids": [65, 66, 67], "labels": [-100, -100, 67]}
PAIR = {"prompt": "P", "chosen": "a", "rejected": "b"}


def labelled(*labels):
    return [{"text": "a", "label": label} for label in labels]


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        ([MASKED, MASKED | {"labels": None}], {}, "line 2: labels is null"),
        ([MASKED, {"input_ids": [1, 2]}], {}, "line 2: no column 'labels'"),
        ([PAIR, PAIR | {"prompt": None}], {}, "line 2: prompt is null"),
        ([{"messages": [ASKED, ANSWERED], "kto_tag": False}], {}, "kto_tag=train"),
        (labelled("0.25", "3.8"), {}, "'0.25' is a score or a list"),
        (labelled("[0, 1]"), {}, "is a score or a list"),
        (labelled("1", "NA"), {}, r"mix numbers \(1\) and names \('NA'\)"),
        (labelled(-1, 0, 1), {}, "line 1: the label '-1'.*--class-names"),
        (labelled(-1), {}, "Every label is -1"),
        (labelled("no"), {"class_names": [False, True]}, "put quotes"),
        (["a"], {"class_names": "a,b"}, "--label-column"),
        ([{"question": "q", "answer": ["a", "b"]}], {}, "the completion is .*not a string"),
        ([{"messages": [ASKED, ANSWERED]}], {"template_variables": "thinkng=1"}, "'thinkng'"),
    ],
)
def test_doubt_is_an_error(tmp_path, records, settings, message):
    with pytest.raises(h5store.Error, match=message):
        store_of(tmp_path / "s", records, seq_len=64, **settings)


@pytest.mark.parametrize(
    ("record", "settings", "text", "target"),
    [
        ({"input_ids": [65, 66, 67], "label": [-100, 66, 67]}, {}, "ABC", "BC"),
        (
            {
                "input_ids": [65, 66, 67],
                "completion_mask": [0, 1, 1],
                "assistant_mask": [1.0, 0, 1],
            },
            {},
            "ABC",
            "C",
        ),
        ({"query": "P", "chosen": "a", "rejected": "b"}, {}, "Pa<eos>", "a<eos>"),
        (PAIR, {"task": "chat"}, "User: P\nAssistant: a<eos>\n", " a<eos>"),
        (
            {
                "chosen": json.dumps([ASKED, ANSWERED]),
                "rejected": json.dumps([ASKED, ANSWERED | {"content": "b"}]),
            },
            {},
            "User: q\nAssistant: a<eos>\n",
            " a<eos>",
        ),
        ({"prompt": "q", "completion": '{"a": 1}'}, {}, 'q{"a": 1}<eos>', '{"a": 1}<eos>'),
        (
            {"instruction": "i", "input": float("nan"), "history": "[]", "output": 3.5},
            {},
            "### Instruction:\ni\n\n### Response:\n3.5<eos>",
            "3.5<eos>",
        ),
        (
            {"instruction": "i", "input": "x", "out": "o"},
            {"prompt_column": "instruction", "completion_column": "out"},
            "### Instruction:\ni\n\n### Input:\nx\n\n### Response:\no<eos>",
            "o<eos>",
        ),
    ],
)
def test_nothing_of_a_record_is_lost_or_wrongly_a_target(tmp_path, record, settings, text, target):
    store = store_of(tmp_path / "s", [record], seq_len=64, **settings)
    prefix, row = "chosen_" * ("chosen" in record), store[0]
    assert store.decode(row[f"{prefix}input_ids"][: row[f"{prefix}length"]]) == text
    assert targets(store, 0, prefix) == [target]


def test_pairs_whose_sides_are_the_same_teach_nothing(tmp_path):
    records = [PAIR, PAIR | {"rejected": "a"}, PAIR | {"chosen": "same 1", "rejected": "same 2"}]
    store = store_of(tmp_path / "s", records, seq_len=4, overlong="truncate")
    assert (len(store), summary(store)["dropped"]) == (1, {"both sides are the same": 2})


def test_labels_keep_their_meaning(tmp_path):
    table = store_of(tmp_path / "table", labelled("10.0", "2.0"))
    assert [table[row]["label"] for row in (0, 1)] == [10, 2]
    data = datasets.Dataset.from_list(labelled(0)).cast_column(
        "label", datasets.ClassLabel(names=["neg", "pos"])
    )
    turned = prepare(data, tmp_path / "turned", tokenizer="bytes", seq_len=2, class_names="pos,neg")
    assert turned[0]["label"] == 1


def test_token_ids_with_one_label_are_classes(tmp_path):
    records = [{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": 1}]
    row = store_of(tmp_path / "classes", records)[0]
    assert (row["length"], row["label"]) == (2, 1)
    assert documents(store_of(tmp_path / "text", records, task="tokens")) == [[5, 6]]
