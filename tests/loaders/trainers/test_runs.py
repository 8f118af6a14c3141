"""A run from one file is one epoch in every trainer, and resumes in each."""

import pytest
import torch
from made import store_of
from training import llama, with_lightning, with_trainer

from h5store import UsageError
from h5store.loaders import RestartableDataLoader, huggingface

pytest.importorskip("trl")

from post_training import byte_tokenizer, config_for

pytestmark = [pytest.mark.usefixtures("quick_collections"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    store = store_of(folder / "s", [f"text {n}" + "." * (n % 9) for n in range(200)], seq_len=None)
    stages = [
        {"steps": 2, "seq_len": 16, "global_batch_size": 2},
        {"steps": 2, "global_batch_size": 4},
        {"steps": 2, "seq_len": 32, "packing": "best-fit"},
    ]
    return {"sources": {"text": {"path": store.path, "with_index": True}}, "stages": stages}


def longer(run):
    return run | {"stages": [*run["stages"][:2], run["stages"][2] | {"steps": 5}]}


def rows_of(run, state=None, **options):
    loader = RestartableDataLoader.from_config(run, **options)
    if state:
        loader.load_state_dict(state)
        loader.seek(0)
    return [batch["index"].tolist() for batch in loader]


def test_workers_and_a_collate_function_follow_the_stages(run):
    expected = rows_of(run)
    assert list(map(len, expected)) == [2, 2, 4, 4, 4, 4]
    assert rows_of(run, num_workers=2, persistent_workers=True) == expected
    assert rows_of(run, collate_fn=torch.utils.data.default_collate) == expected


def test_the_trainer_makes_one_pass_and_resumes_at_each_border(run, tmp_path):
    def train(out, resume=None, run=run, **options):
        loader = RestartableDataLoader.from_config(run)
        options |= {"gradient_accumulation_steps": 1, "num_train_epochs": 3}
        return with_trainer(loader, tmp_path / out, resume and tmp_path / resume, **options)

    whole = train("whole")
    assert whole["seen"] == rows_of(run) and whole["epochs"][-1] == 1
    for step in (2, 4, 5):
        resumed = train("resumed", f"whole/checkpoint-{step}")
        assert (resumed["seen"], resumed["weights"]) == (whole["seen"][step:], whole["weights"])
    state = RestartableDataLoader.from_config(run).state_dict()
    extended = train("longer", "whole/checkpoint-3", longer(run))
    assert whole["seen"][:3] + extended["seen"] == rows_of(longer(run), state)
    assert extended["seen"][:3] == whole["seen"][3:]
    with pytest.raises(UsageError, match="6 optimizer steps left, and max_steps asks for 7"):
        train("too long", max_steps=7)


def test_a_later_stage_is_checked_against_the_model_before_the_first(run):
    from tiny_models import tiny

    with pytest.raises(UsageError, match=r"see each other|packed"):
        RestartableDataLoader.from_config(run).dataset.for_model(tiny("bloom"))


def test_lightning_makes_one_pass_and_resumes_at_each_border(run, tmp_path):
    def train(out, resume=None, run=run):
        loader = RestartableDataLoader.from_config(run)
        checked = loader.dataset.for_model(llama(), checked=["isolation"])
        loader = RestartableDataLoader(checked)
        options = {"accumulate_grad_batches": 1, "max_epochs": 3}
        return with_lightning(loader, tmp_path / out, resume and tmp_path / resume, **options)

    whole = train("whole")
    assert whole["seen"] == rows_of(run)
    for step in (2, 4):
        resumed = train("resumed", f"whole/step-{step}.ckpt")
        assert (resumed["seen"], resumed["weights"]) == (whole["seen"][step:], whole["weights"])
    extended = train("longer", "whole/step-3.ckpt", longer(run))
    assert extended["seen"][:3] == whole["seen"][3:] and len(extended["seen"]) == 6
    for last in ("step-6", "epoch-0", "end"):
        assert train("again", f"whole/{last}.ckpt")["weights"] == whole["weights"]
        assert train("on", f"whole/{last}.ckpt", longer(run))["seen"] == extended["seen"][3:]


def test_trl_trains_through_the_stages(run, tmp_path):
    loader = RestartableDataLoader.from_config(run, balance=True)
    config = config_for("SFT", tmp_path, max_steps=-1)
    options = {"train_loader": loader, "processing_class": byte_tokenizer()}
    trainer = huggingface.RestartableSFTTrainer(llama(258), config, **options)
    assert trainer.train().global_step == loader.step == 6


def test_dpo_takes_epochs_of_pairs(tmp_path):
    from post_training import dataset_of, ours

    pairs = dataset_of(tmp_path / "pairs", "DPO")
    stages = [{"epochs": 1, "global_batch_size": 4}, {"steps": 1, "global_batch_size": 2}]
    run = {"sources": {"pairs": {"path": pairs.store.path}}, "stages": stages}
    loader = RestartableDataLoader.from_config(run)
    options = {"max_steps": -1, "precompute_ref_log_probs": True}
    assert ours("DPO", pairs, tmp_path, loader=loader, **options).train().global_step == 4
    stages[1]["seq_len"] = 128
    with pytest.raises(UsageError, match=r"several lengths.*precompute_ref_log_probs off"):
        ours("DPO", pairs, tmp_path, loader=RestartableDataLoader.from_config(run), **options)
