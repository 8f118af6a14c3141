"""Every framework, on one process and on two. One launch runs all the two-process scenarios."""

import json

import pytest
import training
from accelerate import Accelerator, skip_first_batches
from training import FRAMEWORKS, ROWS, loader_of, planned

import h5store

each_framework = pytest.mark.parametrize("name", FRAMEWORKS)

pytestmark = pytest.mark.usefixtures("quick_collections")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return training.corpus(tmp_path_factory.mktemp("frameworks") / "store")


def joined(first, second):
    return [mine + theirs for mine, theirs in zip(first, second, strict=True)]


@each_framework
def test_a_resumed_run_ends_on_the_weights_of_an_unbroken_one(name, store, tmp_path):
    whole, middle, end = training.whole_and_resumed(name, store, tmp_path)
    plan = planned(store)
    assert (whole["seen"], middle["seen"], end["seen"]) == (plan, plan[3:], plan[10:])
    assert whole["weights"] == middle["weights"] == end["weights"]

    run, *checkpoints = FRAMEWORKS[name]
    other = training.corpus(tmp_path / "other", word="raw")
    for checkpoint in checkpoints:
        with pytest.raises(h5store.StateError, match="belongs to another run"):
            run(loader_of(other), tmp_path / "refused", tmp_path / name / checkpoint)


def test_two_processes(store, tmp_path):
    """This is one test so that pytest-xdist launches the processes once."""
    pytest.importorskip("trl")
    import post_training

    training.torchrun(training.__file__, store.path, tmp_path)
    first, second = (json.loads((tmp_path / f"rank-{r}.json").read_text()) for r in (0, 1))
    plan = planned(store)
    assert sorted(training.flat(plan[:10])) == list(range(ROWS))

    for name, (run, *checkpoints) in FRAMEWORKS.items():
        for mine, theirs, start in zip(first[name], second[name], (0, 3, 10), strict=True):
            assert joined(mine["seen"], theirs["seen"]) == plan[start:], name
            assert mine["weights"] == theirs["weights"] == first[name][0]["weights"], name
        for checkpoint, start in zip(checkpoints, (3, 10), strict=True):
            alone = run(loader_of(store), tmp_path / "one" / name, tmp_path / name / checkpoint)
            assert alone["seen"] == plan[start:], name

    assert joined(first["skipped"]["seen"], second["skipped"]["seen"]) == planned(store, (4, 6))
    stock = joined(first["stock"], second["stock"])
    assert sorted(training.flat(stock)) == list(range(ROWS))
    assert "2 data-parallel ranks" in first["unsharded"]
    assert "a second time" in first["prepared"]

    alone = training.evaluated(store, tmp_path / "one")
    for metrics in first["evaluation"] + second["evaluation"]:
        assert metrics["eval_loss"] == pytest.approx(alone["eval_loss"], rel=1e-6)
        assert metrics["eval_labels"] == alone["eval_labels"]

    for kind, scores in post_training.on_several_ranks(tmp_path / "one").items():
        assert first["trl"][kind] == second["trl"][kind] == pytest.approx(scores, rel=1e-4), kind

    for rank in (first, second):
        assert rank["halves"]["seen"] == rank["lightning halves"]["seen"] == plan[:10]
        halves = rank["halves"]["evaluation"]
        assert halves["eval_loss"] == pytest.approx(alone["eval_loss"], rel=1e-6)
        assert halves["eval_labels"] == alone["eval_labels"]
        assert rank["lightning halves"]["validated"] == [[0, 1], [2, 3], [4]]
        assert "callbacks=[RestartableCallback()]" in rank["split halves"][0]
        assert "would get different batches" in rank["split halves"][1]
        assert "the Trainer's data-parallel rank here" in rank["swapped"]

    for axis in ("tp", "pp"):
        assert first["meshes"][axis] == second["meshes"][axis] == plan[:10]
    assert joined(first["meshes"]["dp"], second["meshes"]["dp"]) == plan[:10]


def test_accelerate_may_not_prepare_the_loader(store):
    with pytest.raises(h5store.UsageError, match="register_for_checkpointing"):
        list(Accelerator(cpu=True).prepare(loader_of(store)))


def test_accelerate_may_skip_batches_once_but_not_twice(store):
    skipping = skip_first_batches(loader_of(store), 3)
    assert [batch["index"].tolist() for batch in skipping] == planned(store)[3:10]
    loader = loader_of(store)
    loader.seek(3)
    with pytest.raises(h5store.UsageError, match="skip a second time"):
        list(skip_first_batches(loader, 3))


def test_a_distributed_checkpoint_keeps_skips_that_a_fresh_loader_lacks(store, tmp_path):
    whole = training.with_dcp(loader_of(store, (12, 15)), tmp_path)
    resumed = training.with_dcp(loader_of(store), tmp_path / "again", tmp_path / "3")
    assert resumed["seen"] == planned(store, (12, 15))[3:]
    assert resumed["weights"] == whole["weights"]
