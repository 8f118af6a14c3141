import json

import pytest
import torch
import training
import transformers
from made import GPT2, store_of
from training import arguments, flat, llama, loader_of, planned, with_trainer
from transformers import AutoTokenizer, Trainer, TrainerCallback

import h5store
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader, evaluation_loader
from h5store.loaders.huggingface import RestartableTrainer, RestartableTrainerMixin

pytestmark = pytest.mark.usefixtures("quick_collections")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return training.corpus(tmp_path_factory.mktemp("trainer") / "store")


@pytest.fixture(scope="module")
def whole(store, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    return with_trainer(loader_of(store), out) | {"out": out}


def loss_by_hand(model, dataset):
    total = count = 0
    for row in dataset:
        inputs = {name: row[name][None] for name in ("input_ids", "attention_mask")}
        logits = model.eval()(**inputs).logits[0, :-1].detach()
        total += torch.nn.functional.cross_entropy(logits, row["labels"][1:], reduction="sum")
        count += (row["labels"][1:] != -100).sum()
    return float(total / count)


def test_it_trains_as_the_stock_trainer_does_on_the_same_batches(store, tmp_path):
    ours = with_trainer(loader_of(store, shuffle=False), tmp_path / "ours", num_train_epochs=1.5)
    model = llama(attention_dropout=0.1)
    options = {"per_device_train_batch_size": 10, "train_sampling_strategy": "sequential"}
    args = arguments(tmp_path / "stock", num_train_epochs=1.5, **options)

    class Stock(Trainer):
        def get_train_dataloader(self):  # a private generator leaves dropout the same numbers
            return torch.utils.data.DataLoader(HDF5Dataset(store), 10, generator=torch.Generator())

    trainer = Stock(model, args)
    trainer.train()
    assert ours["weights"] == training.weights(model)
    epochs = [log["epoch"] for log in trainer.state.log_history if "loss" in log]
    assert ours["epochs"] == pytest.approx(epochs)


@pytest.mark.parametrize(("skip", "limit"), [(None, {}), ((4, 6), {}), ((8, 12), {"max_steps": 8})])
def test_every_checkpoint_resumes_exactly(store, tmp_path, skip, limit):
    whole = with_trainer(loader_of(store, skip), tmp_path, **limit)
    plan = planned(store, skip, 3 if limit else 2)
    assert whole["seen"] == (plan[: len(whole["seen"])] if limit else plan)
    assert len(whole["epochs"]) == (7 if skip and not limit else 8)
    for update in range(1, len(whole["epochs"]) + 1):
        folder = tmp_path / f"checkpoint-{update}"
        resumed = with_trainer(
            loader_of(store), tmp_path / "again", folder, save_strategy="no", **limit
        )
        trained = len(whole["seen"]) - len(resumed["seen"])
        assert resumed["seen"] == whole["seen"][trained:]
        assert (resumed["weights"], resumed["epochs"]) == (whole["weights"], whole["epochs"])
        last = h5store.trace(folder, store, update - 1, accumulation=3)[-10:]
        assert [sample["row"] for sample in last] == whole["seen"][trained - 1]


def test_skipped_batches_are_not_read(store, whole, tmp_path):
    read = []
    loader = loader_of(store)
    noting = loader.dataset.with_transform(lambda row: read.append(int(row["index"])) or row)
    loader = RestartableDataLoader(noting, batch_sampler=loader.batch_sampler)
    with_trainer(loader, tmp_path, whole["out"] / "checkpoint-6")
    assert read == flat(planned(store)[16:])


@pytest.mark.parametrize("options", [{"ignore_data_skip": True}, {}])
def test_a_state_that_was_loaded_by_hand_is_not_skipped_twice(store, whole, tmp_path, options):
    folder, loader = whole["out"] / "checkpoint-2", loader_of(store, num_workers=1)
    loader.load_state_dict(json.loads((folder / "h5store_loader.json").read_text()))
    assert with_trainer(loader, tmp_path, folder, **options)["weights"] == whole["weights"]


@pytest.mark.parametrize(("size", "accumulation"), [(4, 1), (25, 2), (5, 6)])
def test_another_batch_size_loses_and_repeats_nothing(store, whole, tmp_path, size, accumulation):
    loader = loader_of(store, global_batch_size=size)
    options = {"gradient_accumulation_steps": accumulation, "save_strategy": "no"}
    found = with_trainer(loader, tmp_path, whole["out"] / "checkpoint-5", **options)
    assert flat(found["seen"]) == flat(planned(store)[13:])
    assert found["epochs"][-1] == 2


def test_a_whole_epoch_can_be_skipped(store, tmp_path):
    found = with_trainer(loader_of(store, (9, 21)), tmp_path, num_train_epochs=3)
    assert found["seen"] == planned(store, (9, 21), 3)


def test_a_callback_can_skip_while_training(store, tmp_path):
    class Skipper(TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            if state.global_step == 1:
                train_dataloader.skip(4, 6)

    found = with_trainer(loader_of(store), tmp_path, callbacks=[Skipper()])
    assert found["seen"] == planned(store, (4, 6))
    resumed = with_trainer(loader_of(store), tmp_path / "again", tmp_path / "checkpoint-1")
    assert resumed["seen"] == found["seen"][3:]


def test_batches_of_an_unfinished_update_are_trained_after_a_resume(store, tmp_path):
    class Stopper(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 1

    with_trainer(loader_of(store), tmp_path, callbacks=[Stopper()], save_strategy="epoch")
    assert with_trainer(loader_of(store), tmp_path, True)["seen"] == planned(store)[3:]


def test_a_planted_document_is_traced_and_gone_after_a_skip(tmp_path):
    texts = [f"row {number}" for number in range(100)]
    texts[41] = "POISON"
    store = store_of(tmp_path / "store", texts, packing="none")
    seen = with_trainer(loader_of(store), tmp_path, num_train_epochs=1)["seen"]
    logged = next(number for number, batch in enumerate(seen) if 41 in batch) // 3 + 1
    assert logged > 1

    samples = h5store.trace(tmp_path / "checkpoint-4", store, logged - 1, accumulation=3)
    [found] = [sample for sample in samples if "POISON" in sample["text"]]
    assert found["origins"] == [(str(tmp_path / "store.jsonl"), 42)]

    loader, before = loader_of(store, (found["step"],)), tmp_path / f"checkpoint-{logged - 1}"
    again = with_trainer(loader, tmp_path / "again", before, num_train_epochs=1)["seen"]
    assert again == [batch for batch in seen[3 * (logged - 1) :] if 41 not in batch]


def test_other_data_needs_ignore_data_skip(store, whole, tmp_path):
    other, folder = training.corpus(tmp_path / "other", 30), whole["out"] / "checkpoint-2"
    with pytest.raises(h5store.StateError, match=r"had 100 samples.*ignore_data_skip"):
        with_trainer(loader_of(other), tmp_path, folder)
    with pytest.warns(UserWarning, match="from the loader's step 0"):
        found = with_trainer(loader_of(other), tmp_path, folder, ignore_data_skip=True)
    assert found["seen"] == planned(other)


def test_training_again_starts_afresh_and_a_used_up_loader_is_refused(store, tmp_path):
    model, loader, args = llama(), loader_of(store), arguments(tmp_path, save_strategy="no")
    seen, trainer = training.watched(model), RestartableTrainer(model, args, train_loader=loader)
    trainer.train()
    trainer.train()
    loader.seek(15)
    trainer.train()
    assert seen == planned(store) * 2 + planned(store)[15:]
    with pytest.raises(h5store.UsageError, match="already in epoch 2"):
        RestartableTrainer(model, args, train_loader=loader).train()
    with pytest.raises(h5store.StateError, match="no checkpoint"):
        trainer.train(resume_from_checkpoint=True)


@pytest.mark.parametrize("name", ["train_loader", "eval_loader", "train_dataset", "data_collator"])
def test_arguments_that_would_be_ignored_are_refused(store, tmp_path, name):
    options = {"train_loader": loader_of(store), name: HDF5Dataset(store)}
    with pytest.raises(h5store.UsageError, match=name):
        RestartableTrainer(llama(), arguments(tmp_path), **options)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_the_evaluation_loss_is_the_mean_over_all_targets(store, tmp_path, kind, batch_size):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=257, initializer_range=1.0, **sizes)
    model, rows = transformers.AutoModelForCausalLM.from_config(config), HDF5Dataset(store)[:9]
    metrics = training.evaluated(store, tmp_path, model, batch_size)
    assert metrics["eval_loss"] == pytest.approx(loss_by_hand(model, rows), rel=1e-5)
    assert metrics["eval_labels"] == [row["labels"].tolist() for row in rows]


def test_evaluation_by_name_and_of_datasets_leaves_training_alone(store, whole, tmp_path):
    model, rows = llama(attention_dropout=0.1), HDF5Dataset(store)
    trainer = RestartableTrainer(
        model,
        arguments(tmp_path, eval_strategy="steps", eval_steps=3, save_strategy="no"),
        train_loader=loader_of(store),
        eval_loader={"a": evaluation_loader(rows[:5], 2), "b": evaluation_loader(rows[5:8], 2)},
    )
    trainer.train()
    assert training.weights(model) == whole["weights"]
    expected = pytest.approx(loss_by_hand(model, rows[5:8]), rel=1e-5)
    assert trainer.evaluate()["eval_b_loss"] == expected
    assert trainer.evaluate(rows[5:8])["eval_loss"] == expected
    assert trainer.predict(rows[5:8]).metrics["test_loss"] == expected


def test_the_mixin_resumes_and_evaluates_trls_trainer(store, tmp_path):
    trl = pytest.importorskip("trl")
    from post_training import byte_tokenizer

    class Tuner(RestartableTrainerMixin, trl.SFTTrainer):
        pass

    def run(resume):
        model, rows = llama(258), HDF5Dataset(store)[:9]
        seen = training.watched(model)
        trainer = Tuner(
            model,
            arguments(tmp_path, trl.SFTConfig, bf16=False, eval_strategy="epoch", save_steps=2),
            train_loader=loader_of(store, (4, 6)),
            eval_loader=evaluation_loader(rows, 4),
            processing_class=byte_tokenizer(),
        )
        trainer.train(resume)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(loss_by_hand(model, rows), rel=1e-5)
        return seen, training.weights(model)

    seen, weights = run(None)
    assert seen == planned(store, (4, 6))
    assert run(tmp_path / "checkpoint-2") == (seen[6:], weights)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "store"
    return HDF5Dataset(store_of(folder, ["abcd", "efg", "hi"], packing="best-fit"))


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>")


@pytest.mark.parametrize("way", ["stock", "collate", "restartable"])
def test_boundaries_and_labels_reach_the_model(packed, tokenizer, tmp_path, way):
    model, args, calls = llama(50257), arguments(tmp_path, max_steps=1, save_strategy="no"), []
    with torch.no_grad():
        alone = model(torch.tensor([[*b"efg", 256]])).logits[0]
    model.register_forward_hook(
        lambda _, __, given, out: calls.append((given, out)), with_kwargs=True
    )
    if way == "restartable":
        loader = RestartableDataLoader(packed)
        RestartableTrainer(model, args, train_loader=loader).train()
    elif way == "collate":
        Trainer(model, args, packed.collate, packed, processing_class=tokenizer).train()
    else:
        Trainer(model, args, train_dataset=packed).train()
    given, out = calls[-1]  # any others checked the isolation
    assert given["position_ids"].tolist() == [[0, 1, 2, 3, 4, 0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3]]
    labels = [-100, *b"bcd", 256, -100, *b"fg", 256, -100, *b"i", 256, *[-100] * 4]
    assert given["labels"].tolist() == [labels]
    torch.testing.assert_close(out.logits[0, 5:9], alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"remove_unused_columns": False}, {"dataloader_num_workers": 1}]
)
def test_a_collator_that_would_lose_boundaries_is_refused(
    packed, tokenizer, tmp_path, options, mixed
):
    data = Mixture({"only": packed}) if mixed else packed
    args = arguments(tmp_path, max_steps=1, **options)
    with pytest.raises(h5store.UsageError, match=r"attend to each other.*dataset\.collate"):
        Trainer(llama(50257), args, train_dataset=data, processing_class=tokenizer).train()


def test_a_model_that_takes_no_positions_is_refused(packed, tmp_path):
    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=257, n_layer=1))
    with pytest.raises(h5store.UsageError, match="drops position_ids"):
        Trainer(model, arguments(tmp_path), train_dataset=packed).train()


def test_unpacked_rows_train_with_the_padding_collator(store, tokenizer, tmp_path):
    args = arguments(tmp_path, max_steps=1, save_strategy="no")
    data = HDF5Dataset(store)
    trainer = Trainer(llama(50257), args, train_dataset=data, processing_class=tokenizer)
    assert trainer.train().training_loss == pytest.approx(10.8, abs=0.2)  # the log of 50,257
