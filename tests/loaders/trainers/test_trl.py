"""TRL's trainers on stores, against stock TRL on the same records."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import training
import transformers
from made import store_of
from zoo import noise

import h5store
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader
from h5store.loaders.huggingface import RestartableTrainer, RestartableTrainerMixin

trl = pytest.importorskip("trl")

from post_training import (  # noqa: E402
    PAIRS,
    byte_tokenizer,
    config_for,
    dataset_of,
    first_loss,
    models_for,
    ours,
    scores,
    stock,
    tuner,
)

KINDS = ["DPO", "Reward", "KTO"]
PRECOMPUTE = {"precompute_ref_log_probs": True}

pytestmark = pytest.mark.usefixtures("quick_collections")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preferences")
    return {kind: dataset_of(folder / kind, kind) for kind in KINDS}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """Stock TRL's scores over all samples at once, its first loss, and that batch's samples."""
    results = {}
    for kind in KINDS:
        trainer = stock(kind, tmp_path_factory.mktemp("stock"))
        numbers = list(trainer.train_dataset["number"])[:4]
        results[kind] = scores(trainer), first_loss(trainer), numbers
    return results


def starting_with(numbers, dataset):
    """Return a loader over the whole dataset whose first batch has these samples."""
    loader = RestartableDataLoader(dataset, 4)
    if numbers == [0, 1, 2, 3]:
        return loader
    for seed in range(5000):
        loader = RestartableDataLoader(dataset, 4, shuffle=True, seed=seed)
        if sorted(next(iter(loader.batch_sampler))) == sorted(numbers):
            loader.seek(0)
            return loader
    raise AssertionError


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in KINDS), ("DPO", PRECOMPUTE), ("KTO", PRECOMPUTE)]
)
def test_the_first_loss_and_the_evaluation_are_stock_trls(kind, options, data, expected, tmp_path):
    stock_scores, stock_loss, numbers = expected[kind]
    loader = starting_with(numbers, data[kind])
    # KTO's KL term is a mean over the batch, so only the others can take batches of another size.
    eval_batch = 11 if kind == "KTO" else 4
    trainer = ours(kind, data[kind], tmp_path, loader=loader, eval_batch=eval_batch, **options)
    assert scores(trainer) == pytest.approx(stock_scores, rel=1e-4)
    assert first_loss(trainer) == pytest.approx(stock_loss, rel=1e-5)
    assert (trainer.state.log_history[0].get("kl", 1)) > 0


@pytest.mark.parametrize(("kind", "options"), [("DPO", PRECOMPUTE), ("Reward", {})])
def test_rows_give_the_loss_of_documents(kind, options, expected, tmp_path):
    rows = dataset_of(tmp_path / "rows", kind, seq_len=32)
    assert first_loss(ours(kind, rows, tmp_path, **options)) == pytest.approx(expected[kind][1])


class Killer(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == 3:
            raise KeyboardInterrupt


@pytest.mark.parametrize(("kind", "options"), [*((k, {}) for k in KINDS), ("KTO", PRECOMPUTE)])
def test_a_killed_run_resumes_to_the_same_weights(kind, options, data, tmp_path):
    def trainer(out, **more):
        loader = RestartableDataLoader(data[kind], 3, shuffle=True)
        models = models_for(kind)[:1] if options else None
        more |= {"max_steps": 5, "gradient_accumulation_steps": 2, **options}
        return ours(kind, data[kind], tmp_path / out, loader=loader, models=models, **more)

    whole, killed = trainer("whole"), trainer("run", save_strategy="steps", save_steps=3)
    whole.train()
    killed.add_callback(Killer)
    with pytest.raises(KeyboardInterrupt):
        killed.train()
    resumed = trainer("run")
    resumed.train(True)
    assert training.weights(resumed.model) == training.weights(whole.model)
    assert training.weights(whole.model) != training.weights(killed.model)


def test_precomputed_log_probs_are_kept_for_the_same_data_and_reference(data, tmp_path):
    def passes(dataset, scale=1.0):
        model, reference = models_for("DPO")
        reference.lm_head.weight.data *= scale
        calls = []
        reference.register_forward_hook(lambda *_: calls.append(1))
        trainer = ours("DPO", dataset, tmp_path, models=[model, reference], **PRECOMPUTE)
        trainer.evaluate()
        return len(calls)

    assert passes(data["DPO"]) == 3
    assert passes(data["DPO"]) == 0
    assert passes(data["DPO"], scale=2.0) == 3
    assert passes(data["DPO"][:8]) == 2


def test_a_mixture_gets_each_samples_own_log_probs(data, tmp_path):
    def loss(**options):
        mixture = Mixture({"a": data["KTO"][:4], "b": data["KTO"][4:]}, {"a": 1, "b": 1})
        loader = RestartableDataLoader(mixture, 6, shuffle=True)
        return first_loss(ours("KTO", mixture, tmp_path, loader=loader, **options))

    assert loss(**PRECOMPUTE) == pytest.approx(loss(), rel=1e-5)


def test_log_probs_in_columns_take_the_reference_models_place(expected, tmp_path):
    computed = stock("DPO", tmp_path, **PRECOMPUTE).train_dataset
    names = ["ref_chosen_logps", "ref_rejected_logps"]
    records = [
        pair | {name: row[name] for name in names} | {"source": "sums"}
        for pair, row in zip(PAIRS, computed, strict=True)
    ]
    records[-1]["ref_chosen_logps"] = None
    dataset = dataset_of(tmp_path / "store", "DPO", records, [*names, "source"])
    trainer = ours("DPO", dataset, tmp_path, models=models_for("DPO")[:1])
    assert trainer.ref_model is None
    assert first_loss(trainer) == pytest.approx(expected["DPO"][1], rel=1e-5)
    assert trainer.evaluate(dataset[:5])["eval_loss"] > 0
    with pytest.raises(h5store.DataError, match=r"Sample 10 has no value in .*ref_chosen_logps"):
        trainer.evaluate()


def test_new_data_is_not_scored_by_a_model_that_has_since_been_trained(data, tmp_path):
    trainer = ours("DPO", data["DPO"], tmp_path, models=models_for("DPO")[:1], **PRECOMPUTE)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < np.log(2)
    with pytest.raises(h5store.UsageError, match="reference model is gone"):
        trainer.evaluate(data["DPO"][:3])


def test_a_margin_column_reaches_the_reward_loss(tmp_path):
    records = [pair | {"margin": n / 4} for n, pair in enumerate(PAIRS)]
    dataset = dataset_of(tmp_path / "store", "Reward", records, ["margin"])
    loss = first_loss(ours("Reward", dataset, tmp_path))
    assert loss == pytest.approx(first_loss(stock("Reward", tmp_path, records)))
    only_kept = HDF5Dataset(dataset.store)
    assert first_loss(ours("Reward", only_kept, tmp_path)) == pytest.approx(loss)
    evaluated = [ours("Reward", one, tmp_path).evaluate() for one in (dataset, only_kept)]
    assert evaluated[0]["eval_loss"] == pytest.approx(evaluated[1]["eval_loss"])


def test_an_old_trl_is_refused(data, tmp_path, monkeypatch):
    versions = {"transformers": "5.21.0", "trl": "1.5.1"}
    monkeypatch.setattr(
        "h5store.loaders.trainers.arguments.metadata", SimpleNamespace(version=versions.get)
    )
    with pytest.raises(h5store.UsageError, match=r"need trl 1\.14\.2 or later, and 1\.5\.1"):
        ours("DPO", data["DPO"], tmp_path)


def test_the_reference_may_come_by_position_with_args_by_name(data, tmp_path):
    model, reference = models_for("KTO")
    trainer = tuner("KTO")(
        model,
        reference,
        args=config_for("KTO", tmp_path),
        train_loader=RestartableDataLoader(data["KTO"], 4),
        processing_class=byte_tokenizer(),
    )
    assert trainer.ref_model is reference


def test_dpo_with_images_gives_stock_trls_loss(tmp_path):
    from datasets import Dataset

    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.role }}:"
        "{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for part in turn.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8),
        tokenizer,
        patch_size=4,
        chat_template=tokenizer.chat_template,
    )

    def llava(seed):
        text = training.llama(259, initializer_range=0.3).config
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        vision = transformers.CLIPVisionConfig(
            image_size=8, patch_size=4, num_hidden_layers=2, **sizes
        )
        torch.manual_seed(seed)
        config = transformers.LlavaConfig(
            vision_config=vision, text_config=text, image_token_index=258, image_seq_length=4
        )
        return transformers.LlavaForConditionalGeneration(config)

    def turn(role, text, images=0):
        parts = [{"type": "image"}] * images + [{"type": "text", "text": text}]
        return [{"role": role, "content": parts}]

    images = [[noise(12, 9, n + count) for count in range(1 + n % 2)] for n in range(4)]
    records = [
        {"prompt": turn("user", pair["prompt"], len(shown))}
        | {side: turn("assistant", pair[side]) for side in ("chosen", "rejected")}
        for pair, shown in zip(PAIRS, images, strict=False)
    ]
    stock_trainer = trl.DPOTrainer(
        llava(0),
        llava(1),
        config_for("DPO", tmp_path),
        train_dataset=Dataset.from_list(
            [record | {"images": shown} for record, shown in zip(records, images, strict=True)]
        ),
        processing_class=processor,
    )
    for number, (record, shown) in enumerate(zip(records, images, strict=True)):
        record["images"] = [f"{number}-{count}.png" for count in range(len(shown))]
        for name, image in zip(record["images"], shown, strict=True):
            image.save(tmp_path / name)
    store = store_of(tmp_path / "store", records, tokenizer=tokenizer, seq_len=None, image_tokens=4)
    trainer = tuner("DPO")(
        llava(0),
        llava(1),
        config_for("DPO", tmp_path),
        train_loader=RestartableDataLoader(HDF5Dataset(store, image_processor=processor), 4),
        processing_class=processor,
    )
    assert first_loss(trainer) == pytest.approx(first_loss(stock_trainer), rel=1e-5)


def test_dpo_with_lora_takes_the_base_model_for_its_reference(data, tmp_path):
    peft = pytest.importorskip("peft")
    trainer = tuner("DPO")(
        models_for("DPO")[0],
        config_for("DPO", tmp_path),
        train_loader=RestartableDataLoader(data["DPO"].with_columns(source=["sums"] * 11), 4),
        processing_class=byte_tokenizer(),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
    )
    assert first_loss(trainer) == pytest.approx(np.log(2))


@pytest.mark.parametrize(("kind", "given"), [("DPO", "KTO"), ("Reward", "KTO"), ("KTO", "DPO")])
def test_a_store_of_another_task_is_refused(kind, given, data, tmp_path):
    with pytest.raises(h5store.UsageError, match=f"{kind}Trainer needs .* batches have"):
        ours(kind, data[given], tmp_path).train()


def test_pairs_are_refused_by_the_trainer_for_plain_text(data, tmp_path):
    with pytest.raises(h5store.UsageError, match="SFTTrainer needs"):
        ours("SFT", data["DPO"], tmp_path, models=models_for("SFT")[:1]).train()


@pytest.mark.parametrize("name", ["GRPOTrainer", "RLOOTrainer", "own", "inherited"])
def test_a_trainer_with_its_own_sampler_is_refused(name, data):
    class Grouping(transformers.Trainer):
        def get_train_dataloader(self):
            raise AssertionError

    bases, methods = {
        "own": ([transformers.Trainer], {"_get_train_sampler": None}),
        "inherited": ([Grouping], {}),
    }.get(name) or ([getattr(trl, name)], {})
    with pytest.raises(h5store.UsageError, match=r"needs its own sampler.*without the mixin"):
        type("Mine", (RestartableTrainerMixin, *bases), methods)(
            train_loader=RestartableDataLoader(data["DPO"])
        )


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_whose_batches_are_unknown_is_refused(data):
    from trl.experimental.orpo import ORPOTrainer

    with pytest.raises(h5store.UsageError, match="batches that ORPOTrainer needs"):
        type("Mine", (RestartableTrainerMixin, ORPOTrainer), {})(
            train_loader=RestartableDataLoader(data["DPO"])
        )


def test_settings_for_raw_text_are_harmless(tmp_path):
    chats = [
        {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": reply}]}
        for reply in ("yes", "no", "perhaps", "never")
    ]
    dataset = HDF5Dataset(store_of(tmp_path / "chats", chats, seq_len=None))
    model = models_for("SFT")[0]
    with torch.no_grad():
        by_the_model = model(**RestartableDataLoader(dataset, 4).peek()).loss.item()
    settings = {"assistant_only_loss": True, "packing": True, "padding_free": True}
    trainer = ours("SFT", dataset, tmp_path, models=[model], **settings)
    assert first_loss(trainer) == pytest.approx(by_the_model, rel=1e-5)
    assert trainer.args.assistant_only_loss
    assert trainer.evaluate(dataset)["eval_loss"] < by_the_model


def sft_weights(dataset, out, accumulation=1):
    model, size = training.llama(258, initializer_range=0.3), len(dataset) // accumulation
    args = config_for("SFT", out, gradient_accumulation_steps=accumulation, optim="sgd")
    loader = RestartableDataLoader(dataset, size)
    tuner("SFT")(model, args, train_loader=loader, processing_class=byte_tokenizer()).train()
    return training.weights(model)


def test_shifted_batches_accumulate_to_the_update_of_one_pass(tmp_path):
    store = store_of(tmp_path / "s", ["a", "b", "a longer text", "and another"], seq_len=None)
    accumulated = sft_weights(HDF5Dataset(store, "shifted"), tmp_path, accumulation=2)
    assert accumulated == pytest.approx(sft_weights(HDF5Dataset(store), tmp_path), abs=1e-7)


def test_the_evaluation_of_shifted_batches_is_the_mean_over_all_targets(tmp_path):
    store = store_of(tmp_path / "s", ["a", "b", "a longer text"], seq_len=None)
    model, loader = training.llama(258), RestartableDataLoader(HDF5Dataset(store), 3)
    expected = model(**loader.peek()).loss.item()
    args = config_for("SFT", tmp_path, per_device_eval_batch_size=2)
    trainer = tuner("SFT")(model, args, train_loader=loader, processing_class=byte_tokenizer())
    assert trainer.evaluate(HDF5Dataset(store, "shifted"))["eval_loss"] == pytest.approx(expected)


def test_the_trainer_takes_verdicts_only_with_a_loss_of_its_own(data, tmp_path):
    class Weighing(RestartableTrainer):
        def compute_loss(self, model, inputs, **options):
            return model(input_ids=inputs["input_ids"]).logits.mean() * inputs["label"].sum()

    def trained(kind):
        args = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
        loader = RestartableDataLoader(data["KTO"], 2)
        return kind(training.llama(258), args, train_loader=loader).train().global_step

    assert trained(Weighing) == 1
    with pytest.raises(h5store.UsageError, match="whose verdict is false"):
        trained(RestartableTrainer)


def test_sft_is_refused_verdicts_and_prompts(data, tmp_path):
    with pytest.raises(h5store.UsageError, match="whose verdict is false"):
        sft_weights(data["KTO"], tmp_path)
    prompts = store_of(tmp_path / "s", [{"prompt": "1+1="}], seq_len=None, task="prompt")
    with pytest.raises(h5store.UsageError, match="not prompts or classes"):
        sft_weights(HDF5Dataset(prompts), tmp_path)
