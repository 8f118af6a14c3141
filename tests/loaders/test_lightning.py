import csv

import pytest
import training
from lightning.pytorch.loggers import CSVLogger
from training import loader_of, planned, with_lightning

import h5store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return training.corpus(tmp_path_factory.mktemp("lightning") / "store")


@pytest.mark.parametrize("limit", [{}, {"max_epochs": -1, "max_steps": 7}])
@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("skip", [None, (4, 6), (8, 12)])
def test_every_checkpoint_resumes_exactly(store, tmp_path, skip, validate, limit):
    options = {"validate": validate} | limit
    whole = with_lightning(loader_of(store, skip), tmp_path, **options)
    assert whole["seen"] == planned(store, skip, 3)[: len(whole["seen"])]
    first_epoch = 8 if skip else 10
    assert len(whole["seen"]) > first_epoch + 3
    done = {f"step-{n}": min(3 * n, first_epoch) for n in range(1, 4 if skip else 5)}
    done |= dict.fromkeys(["epoch-0", "valid-0"][: 1 + validate], first_epoch)
    for name, batches in done.items():
        path = tmp_path / f"{name}.ckpt"
        resumed = with_lightning(loader_of(store), tmp_path / "again", path, **options)
        assert resumed["seen"] == whole["seen"][batches:], name
        assert resumed["weights"] == whole["weights"], name


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("limit", [{}, {"max_epochs": -1, "max_steps": 8}])
@pytest.mark.parametrize("stop", [2, 4])
def test_a_run_that_max_steps_ended_goes_on_in_the_same_epoch(
    store, tmp_path, stop, limit, validate
):
    whole = with_lightning(loader_of(store), tmp_path / "whole")
    first = with_lightning(loader_of(store), tmp_path, max_steps=stop, validate=validate)
    end = tmp_path / "end.ckpt"
    second = with_lightning(loader_of(store), tmp_path / "again", end, validate=validate, **limit)
    assert first["seen"] + second["seen"] == planned(store)
    assert second["weights"] == whole["weights"]


def test_a_shortened_epoch_still_ends_with_an_update_and_validation(store, tmp_path):
    found = with_lightning(loader_of(store, (4, 6)), tmp_path, validate=True)
    assert found["seen"] == planned(store, (4, 6))
    assert found["validations"] == [3, 7]


@pytest.mark.parametrize("limit", [{}, {"max_epochs": -1, "max_steps": 7}])
def test_a_logged_step_is_the_one_to_trace(store, tmp_path, limit):
    for resume, first in [(None, 0), ("step-1", 1), ("step-3", 3), ("epoch-0", 3)]:
        loader, logger = loader_of(store, (4, 6)), CSVLogger(tmp_path)
        out, path = (
            (tmp_path / "again", tmp_path / f"{resume}.ckpt") if resume else (tmp_path, None)
        )
        with_lightning(loader, out, path, logger=logger, log_every_n_steps=1, **limit)
        with open(logger.experiment.metrics_file_path) as file:
            logged = [(int(line["step"]), float(line["row"])) for line in csv.DictReader(file)]
        # Lightning logs the last batch of each update.
        assert logged == [(n, loader.trace(n, accumulation=3)[-10]["row"]) for n in range(first, 7)]


def test_a_whole_epoch_can_be_skipped(store, tmp_path):
    found = with_lightning(loader_of(store, (9, 21)), tmp_path, max_epochs=3)
    assert found["seen"] == planned(store, (9, 21), 3)


@pytest.mark.parametrize("size", [4, 20, 25])
@pytest.mark.parametrize("updates", [1, 2])
def test_another_batch_size_loses_and_repeats_nothing(store, tmp_path, size, updates):
    with_lightning(loader_of(store), tmp_path)
    loader = loader_of(store, global_batch_size=size)
    found = with_lightning(loader, tmp_path / "again", tmp_path / f"step-{updates}.ckpt")
    assert training.flat(found["seen"]) == training.flat(planned(store)[3 * updates :])


def test_limit_train_batches_is_kept(store, tmp_path):
    found, plan = with_lightning(loader_of(store), tmp_path, limit_train_batches=4), planned(store)
    assert found["seen"] == plan[:4] + plan[10:14]


def test_training_without_the_callback_is_refused_before_the_first_batch(store, tmp_path):
    loader = loader_of(store)
    with pytest.raises(h5store.UsageError, match=r"callbacks=\[RestartableCallback\(\)\]"):
        with_lightning(loader, tmp_path, callback=False, validate=True)
    assert not list(tmp_path.glob("*.ckpt"))


def test_several_loaders_are_refused(store, tmp_path):
    with pytest.raises(h5store.UsageError, match="use a Mixture"):
        with_lightning([loader_of(store), loader_of(store)], tmp_path)
