"""A new setting orphans no cache, store or unfinished task of those who do not use it."""

import logging
import shutil
from pathlib import Path

import pytest
from faults import FAST, corpus, stamps

import h5store
from h5store.preprocess import Settings, prepare
from h5store.preprocess.documents.source import changes, deciding_settings
from h5store.preprocess.run import receipts

pytestmark = pytest.mark.filterwarnings("ignore::h5store.preprocess.api.SummaryWarning")


def test_a_store_of_the_release_is_still_up_to_date(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2] / "data")
    shutil.copytree("store-v2", tmp_path / "s")
    before, settings = stamps(tmp_path / "s"), h5store.open("store-v2").info()["settings"]
    given = {name: settings[name] for name in ("tokenizer", "on_error", "keep_columns")}
    prepare("questions.jsonl", tmp_path / "s", **given)
    assert stamps(tmp_path / "s") == before


def test_a_new_setting_counts_only_where_it_is_used():
    class Later(Settings):
        seed: int | None = None
        mode: str = "usual"

    given = {"tokenizer": "bytes", "seq_len": 8}
    today = deciding_settings(Settings(**given))
    assert deciding_settings(Later(**given, mode="usual")) == today
    seeded = deciding_settings(Later(**given, seed=0))
    assert changes(today, seeded) == ["seed was None, and is now 0"]


@pytest.mark.parametrize("revised", [False, True])
def test_unfinished_tasks_of_another_revision_are_done_again(
    tmp_path, monkeypatch, caplog, revised
):
    source, out = corpus(tmp_path / "corpus.jsonl"), tmp_path / "out"
    prepare(source, out, part="0/3", **FAST)
    monkeypatch.setattr(receipts, "REVISION", receipts.REVISION + revised)
    monkeypatch.setattr(logging.getLogger("h5store"), "propagate", True)
    caplog.set_level(logging.INFO, "h5store")
    prepare(source, out, part="0/3", **FAST)
    assert ("Reused 1 of 1 tasks" in caplog.text) != revised
