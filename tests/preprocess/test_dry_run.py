import pytest
from made import jsonl, store_of

from h5store import DataError
from h5store.preprocess import prepare

PAIRS = [
    {"prompt": f"Q{number}? ", "completion": "Yes\x1b[2J", "id": number} for number in range(5)
]


def test_it_shows_what_was_recognised_and_the_targets_and_writes_nothing(tmp_path, capsys):
    source = jsonl(tmp_path / "in.jsonl", PAIRS)
    options = {"tokenizer": "bytes", "keep_columns": ["id"], "dry_run": True}
    assert prepare(source, tmp_path / "out", **options) is None
    shown = capsys.readouterr().out
    assert "columns: prompt, completion" in shown and "5 records, which gave 5 documents" in shown
    assert "in.jsonl, line 2 (12 tokens)\nQ1? ⟦Yes\\x1b[2J<eos>⟧\nid: 1\n" in shown
    assert list(tmp_path.iterdir()) == [source]


def test_it_cuts_as_the_rows_would(capsys):
    prepare(PAIRS, tokenizer="bytes", seq_len=6, overlong="truncate", dry_run=True)
    shown = capsys.readouterr().out
    assert "Q0? ⟦Ye⟧" in shown and "5 answers were cut short" in shown


def test_it_stops_at_a_bad_record_as_the_run_would(capsys):
    records = [*PAIRS, {"prompt": "Q"}]
    with pytest.raises(DataError, match="line 6: no column 'completion'"):
        prepare(records, tokenizer="bytes", dry_run=True)
    prepare(records, tokenizer="bytes", dry_run=True, on_error="skip")
    assert "1: missing column" in capsys.readouterr().out


def test_it_shows_what_a_filter_keeps_of_a_store(tmp_path, capsys):
    store = store_of(tmp_path / "s", PAIRS, seq_len=None, keep_columns=["id"])
    prepare(store, where="id > 3", dry_run=True)
    shown = capsys.readouterr().out
    assert "Q4? ⟦" in shown and "Q3?" not in shown and "4: left out by --where" in shown


def test_it_tries_the_first_hundred_records_of_all_files_and_splits(tmp_path, capsys):
    files = [jsonl(tmp_path / f"{name}.jsonl", [name * n for n in range(1, 300)]) for name in "bc"]
    files.insert(0, jsonl(tmp_path / "a.jsonl", ["only"]))
    prepare(files, tokenizer="bytes", splits="x=0.5,y=0.5", dry_run=True)
    shown = capsys.readouterr().out
    assert "100 records, which gave 100 documents" in shown
    places = [line.rpartition("/")[2] for line in shown.splitlines() if line.endswith("tokens)")]
    assert places == [
        "a.jsonl, line 1 (5 tokens)",
        "b.jsonl, line 1 (2 tokens)",
        "b.jsonl, line 2 (3 tokens)",
    ]
