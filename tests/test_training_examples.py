import json
import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch
import training

import h5store

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")  # its advice
            return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("name", ["plain_loop.py", "with_lightning.py"])
@pytest.mark.parametrize("own_store", [False, True])
def test_a_second_run_ends_where_an_unbroken_one_does(run, tmp_path, name, own_store):
    store = [training.corpus(tmp_path / "store").path] if own_store else []
    whole = run(name, *store, "--steps", 20, "--out", "whole")
    run(name, *store, "--steps", 10)
    resumed = run(name, *store, "--steps", 20)
    assert resumed["loader"].state_dict() == whole["loader"].state_dict()
    assert resumed["loader"].step == 20
    assert training.weights(resumed["model"]) == training.weights(whole["model"])


def test_the_plain_loop_runs_under_torchrun_and_resumes_on_one_process(run, tmp_path, capsys):
    launched = training.torchrun(EXAMPLES / "plain_loop.py", "--steps", 10, cwd=tmp_path)
    assert launched.stdout.count("10 steps: loss") == 1
    resumed = run("plain_loop.py", "--steps", 20)
    assert "resumed at step 10" in capsys.readouterr().out
    whole = run("plain_loop.py", "--steps", 20, "--out", "whole")
    torch.testing.assert_close(
        resumed["model"].state_dict(), whole["model"].state_dict(), atol=1e-3, rtol=0
    )
    assert len(h5store.trace("data/plain-loop", "data/plain-loop/store", 9)) == 16


def test_the_chat_example_learns_and_resumes(run, tmp_path):
    run("chat_trainer.py", "--steps", 10)
    trainer = run("chat_trainer.py", "data/chat-trainer/store", "--steps", 20)["trainer"]
    losses = [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]
    assert len(losses) == 2
    assert losses[1] < losses[0]
    saved = tmp_path / "data/chat-trainer/checkpoint-20/h5store_loader.json"
    assert json.loads(saved.read_text())["step"] == trainer.train_loader.step > 30
