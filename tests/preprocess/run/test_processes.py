"""Worker processes start while the tokenizer loads, and only if they will be used."""

import multiprocessing

import pytest
from faults import FAST, corpus

import h5store
from h5store.preprocess import prepare
from h5store.preprocess.tokenize import tokenizer

TWO_WORKERS = FAST | {"workers": 2, "record_fn": dict}


@pytest.fixture
def source(tmp_path):
    return corpus(tmp_path / "corpus.jsonl", 3.5)


@pytest.fixture
def started(monkeypatch):
    """The processes that had been started whenever a tokenizer was loaded."""
    before, load, processes = set(multiprocessing.active_children()), tokenizer.load, []

    def noting_load(*arguments):
        processes.extend(set(multiprocessing.active_children()) - before)
        return load(*arguments)

    monkeypatch.setattr(tokenizer, "load", noting_load)
    return processes


def test_an_error_before_the_first_task_leaves_no_process(source, started, tmp_path, capfd):
    with pytest.raises(h5store.UsageError, match="--eos-token"):
        prepare(source, tmp_path / "out", eos_token="<none>", **TWO_WORKERS)
    assert [process.is_alive() for process in started] == [False, False]
    assert capfd.readouterr().err == ""


def test_a_rerun_a_dry_run_and_small_plain_text_start_none(source, started, tmp_path):
    prepare(source, tmp_path / "out", **TWO_WORKERS | {"workers": 1})
    prepare(source, tmp_path / "out", **TWO_WORKERS)
    prepare(source, dry_run=True, **TWO_WORKERS)
    prepare(source, tmp_path / "text", **TWO_WORKERS | {"record_fn": None})
    assert started == []
