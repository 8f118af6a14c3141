import datetime
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from made import jsonl

from h5store import DataError, UsageError
from h5store.preprocess import prepare

pytestmark = pytest.mark.filterwarnings("ignore::h5store.preprocess.api.SummaryWarning")


@pytest.fixture
def kept(tmp_path):
    """Prepare records, and return the values of one column as plain data."""

    def kept(records, name, **options):
        store = prepare(records, tmp_path / "s", tokenizer="bytes", keep_columns=[name], **options)
        return [np.asarray(document[name]).tolist() for document in store]

    return kept


def texts(values):
    return [{"text": f"text {number}", "x": value} for number, value in enumerate(values)]


@pytest.mark.parametrize(
    "values",
    [
        [2**62 + 1, -3, None],
        [True, None, False],
        ["é", "", None, "東京"],
        [[[1.5, 2]], None, [[3, 4]]],
        [1] * 70 + [0.1],
        [None] * 70 + ["late"],
        [None, None],
        [1, 2**64 - 1, None],
    ],
)
def test_values_come_back_as_they_were(kept, values):
    assert kept(texts(values), "x") == values


def test_dates_become_text_and_nan_a_null(kept):
    assert kept(texts([datetime.date(2030, 1, 2), float("nan")]), "x") == ["2030-01-02", None]


def test_a_path_reaches_into_objects_that_first_appear_late(kept):
    records = [{"text": "a"}] * 70 + [{"text": "b", "meta": {"quality": {"score": 3}}}]
    assert kept(records, "meta.quality.score") == [None] * 70 + [3]


def test_values_follow_dropped_records_the_record_function_and_a_shuffle(kept):
    def twice(record):
        return [{"text": "" if record["x"] == 2 else "a", "y": record["x"] * n} for n in (1, 10)]

    values = kept(texts([1, 2, 3]), "y", record_fn=twice, shuffle=3)
    assert sorted(values) == [1, 3, 10, 30] != values


def test_each_turn_gets_its_chats_value(kept):
    exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    records = [{"messages": exchange * turns, "weight": turns / 4} for turns in (2, 1)]
    assert kept(records, "weight", per_turn=True) == [0.5, 0.5, 0.25]


def test_values_for_each_token_lose_the_padding_with_their_ids(kept):
    records = [
        {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "top": [[0, 0], [1, 2], [3, 4]]},
        {"input_ids": [7, 8], "attention_mask": [1, 1], "top": None},
        {"input_ids": [7, 8], "attention_mask": [1, 1], "top": [[5, 6], [7, 8.5]]},
    ]
    assert kept(records, "top") == [[[1, 2], [3, 4]], None, [[5, 6], [7, 8.5]]]


@pytest.mark.parametrize(
    ("records", "said"),
    [
        (texts([1, "one"]), "line 2: the column 'x' holds a string here, and a number in earlier"),
        (texts([True, 1]), "line 2: the column 'x' holds a number here, and a bool"),
        (texts([[1, 2], [3]]), r"line 2: .* the shape \[1\] here, and numbers of the shape \[2\]"),
        (texts([{"a": 1}]), "line 1: the column 'x' holds .* name its keys, as in x.a"),
        (texts([np.zeros([1] * 33)]), "line 1: the column 'x' has 33 dimensions"),
        (texts([["a"]]), "line 1: the column 'x' holds .* --record-fn"),
        (texts([2**60 + 1, 0.5]), "both fractions and 1152921504606846977"),
        ([{"text": "a", "meta": {"y": 1}}], "no column 'x' .* Its columns are: text, meta.y."),
        (
            [{"input_ids": [1, 2], "x": [0.5, 1]}, {"input_ids": [1, 2, 3], "x": [0.5, 1]}],
            "line 2: 3 ids, but 2 values in the column 'x'",
        ),
    ],
)
def test_what_cannot_be_kept_is_refused_with_its_place(kept, records, said):
    with pytest.raises(DataError, match=said):
        kept(records, "x")


def test_a_type_may_not_change_between_files_of_different_tasks(kept, tmp_path):
    nulls = [{"text": "a" * 9000, "x": None}] * 70
    files = [jsonl(tmp_path / f"{value}.jsonl", nulls + texts([value])) for value in (1, "one")]
    said = (
        r"one.jsonl, line 71: the column 'x' holds a string here, and a number in .*1.jsonl, line"
    )
    with pytest.raises(DataError, match=said):
        kept(files, "x")


def test_a_record_of_another_type_can_be_skipped(kept):
    assert kept(texts([1, "one", 2]), "x", on_error="skip") == [1, 2]


def test_the_name_of_a_field_is_refused(kept):
    with pytest.raises(UsageError, match="has its own 'length'"):
        kept([{"text": "a", "length": 1}], "length")


def table(folder, cells):
    (folder / "in.csv").write_text("text,x\n" + "".join(f"a,{cell}\n" for cell in cells))
    return folder / "in.csv"


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["3", "", "0.5", "1e-05"], [3, None, 0.5, 1e-05]),
        (["NA", "n/a", ".5", " 2"], [None, None, 0.5, 2]),
        ([""] * 5000 + ["7"], [None] * 5000 + [7]),
        (["0.50", "1.25"], [0.5, 1.25]),
        (["0.5", "1.0E10", "1.2E-4", "-Infinity"], [0.5, 1e10, 1.2e-4, -np.inf]),
        (["TRUE", "", "false"], [True, None, False]),
    ],
)
def test_a_table_gives_numbers_and_nulls(kept, tmp_path, cells, values):
    assert kept(table(tmp_path, cells), "x") == values


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12", ""],
        ["3.1"] * 70 + ["3.10"],
        ["1234567", "12e4567"],
        ["1234567", "1234e56"],
        ["1", "98765432109876543210"],
        ["NA", "DE"],
    ],
)
def test_a_table_gives_text_where_a_number_would_lose_something(kept, tmp_path, cells):
    assert kept(table(tmp_path, cells), "x") == cells


def test_a_word_among_numbers_is_named_before_any_work(kept, tmp_path):
    source = table(tmp_path, ["high", "1", "2"])
    with pytest.raises(DataError, match="line 2: 'high' is in the column 'x', which holds numbers"):
        kept(source, "x")
    assert not (tmp_path / "s").exists()
    assert kept(source, "x", on_error="skip") == [1, 2]


def test_json_ids_over_64_bits_are_refused(kept, tmp_path):
    with pytest.raises(DataError, match=f"line 1: the column 'x' holds {2**70}"):
        kept(jsonl(tmp_path / "in.jsonl", texts([2**70, 2**70 + 1])), "x")


@pytest.mark.parametrize("value", [[2**63 + 1, 1], [[2**53 + 1, 0.5]]])
def test_a_list_that_floats_would_round_is_refused(kept, value):
    with pytest.raises(DataError, match="line 1: the column 'x' holds"):
        kept(texts([value]), "x")


def test_a_uuid_is_kept_as_its_text(kept):
    assert kept(texts([uuid.UUID(int=7)]), "x") == [str(uuid.UUID(int=7))]


def test_arrays_that_are_nearly_all_null_are_refused(kept):
    with pytest.raises(DataError, match="null in 2,997 of 3,000 records"):
        kept(texts(([[0.5] * 1024] + [None] * 999) * 3), "x")


def test_parquet_columns_keep_their_type(tmp_path):
    columns = {
        "text": ["a"] * 71,
        "meta": pa.array([{"score": 0.7}] * 71, pa.struct([("score", pa.float32())])),
        "hash": pa.array([1] * 70 + [2**63], pa.uint64()),
        "url": ["é".encode()] * 71,
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    names = ["meta.score", "hash", "url"]
    last = prepare(tmp_path / "a.parquet", tmp_path / "s", tokenizer="bytes", keep_columns=names)[
        70
    ]
    assert [last[name] for name in names] == [np.float32(0.7), 2**63, "é"]
    assert last["meta.score"].dtype == np.float32


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("lang", ["de", "e n"]),
        ("year", [2030, 2031]),
        ("month", [9, 10]),
        ("zip", ["01234", "05678"]),
    ],
)
def test_the_partitions_of_parquet_are_columns(kept, tmp_path, name, values):
    columns = {"text": ["a", "b"], "lang": ["de", "e n"], "year": [2030, 2031]}
    columns |= {"month": ["09", "10"], "zip": ["01234", "05678"]}
    pq.write_to_dataset(pa.table(columns), tmp_path / "data", ["lang", "year", "month", "zip"])
    assert kept(tmp_path / "data", name) == values


def test_the_named_index_of_a_data_frame_is_a_column(kept, tmp_path):
    frame = pd.DataFrame({"text": ["a", "b"]}, pd.RangeIndex(5, 7, name="id"))
    frame.to_parquet(tmp_path / "a.parquet")
    assert kept(tmp_path / "a.parquet", "id") == [5, 6]


def test_a_decimal_comma_is_not_guessed(kept, tmp_path):
    with pytest.raises(DataError, match=r"line 2: '1,5' .* decimals or thousands"):
        kept(table(tmp_path, ['"1,5"', '"1,234"']), "x")
