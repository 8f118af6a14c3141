"""Tiny runs of TRL's trainers on stores, and on the same records without h5store."""

import torch
import transformers
import trl
from made import store_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from training import arguments, llama
from transformers.convert_slow_tokenizer import bytes_to_unicode

from h5store.loaders import HDF5Dataset, RestartableDataLoader, evaluation_loader, huggingface

PAIRS = [
    {"prompt": f"{n}+{n}=", "chosen": f"{2 * n}" + "!" * (n % 3), "rejected": "no" * (1 + n % 4)}
    for n in range(11)
]
VERDICTS = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if n % 3 else "rejected"]}
    | {"label": bool(n % 3)}
    for n, pair in enumerate(PAIRS)
]
RECORDS = {"DPO": PAIRS, "Reward": PAIRS, "KTO": VERDICTS}


def byte_tokenizer():
    """The vocabulary of the `bytes` tokenizer, with a pad token that the stores do not have."""
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    inner = Tokenizer(models.BPE(vocabulary, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<eos>", "<pad>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", pad_token="<pad>"
    )


def dataset_of(folder, kind, records=None, columns=None, **settings):
    settings = {"seq_len": None, "task": "unpaired" if kind == "KTO" else "preference"} | settings
    if columns:
        settings["keep_columns"] = columns
    store = store_of(folder, records or RECORDS[kind], **settings)
    return HDF5Dataset(store, columns=columns)


def models_for(kind):
    """Return the model, and a reference that differs from it, or every first loss would be one."""
    model = llama(258, initializer_range=0.3)
    if kind == "Reward":
        model.config.num_labels = 1
        return [transformers.LlamaForSequenceClassification(model.config)]
    return [model, llama(258, initializer_range=0.6)]


def config_for(kind, out, **options):
    options = {"gradient_accumulation_steps": 1, "save_strategy": "no", "max_steps": 1} | options
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 11}
    plain = {"bf16": False, "activation_checkpointing": False, "pad_to_multiple_of": None}
    return arguments(out, getattr(trl, f"{kind}Config"), **sizes | plain | options)


def tuner(kind):
    return getattr(huggingface, f"Restartable{kind}Trainer")


def ours(kind, data, out, *, models=None, loader=None, eval_batch=4, **options):
    return tuner(kind)(
        *models or models_for(kind),
        config_for(kind, out, **options),
        train_loader=loader or RestartableDataLoader(data, global_batch_size=4),
        eval_loader=evaluation_loader(data, eval_batch),
        processing_class=byte_tokenizer(),
    )


def stock(kind, out, records=None, **options):
    from datasets import Dataset

    records = [record | {"number": n} for n, record in enumerate(records or RECORDS[kind])]
    return getattr(trl, f"{kind}Trainer")(
        *models_for(kind),
        config_for(kind, out, train_sampling_strategy="sequential", **options),
        train_dataset=Dataset.from_list(records),
        eval_dataset=Dataset.from_list(records),
        processing_class=byte_tokenizer(),
    )


def first_loss(trainer):
    trainer.train()
    return trainer.state.log_history[0]["loss"]


def scores(trainer):
    """Return the evaluation's loss, and the metrics that are means over samples."""
    names = ["loss", "rewards/accuracies", "rewards/margins", "logps/chosen", "accuracy", "margin"]
    if hasattr(trainer, "calculate_KL"):
        names = ["loss"]
    metrics = trainer.evaluate()
    return {name: metrics[f"eval_{name}"] for name in names if f"eval_{name}" in metrics}


def on_several_ranks(out):
    """Evaluate 11 samples, which two ranks cannot share evenly, and train one step."""
    results = {}
    for kind, options in {
        "DPO": {"precompute_ref_log_probs": True},
        "Reward": {},
        "KTO": {"loss_type": "apo_zero_unpaired"},
    }.items():
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else "alone"
        data = dataset_of(out / f"{kind}-{rank}", kind)
        trainer = ours(kind, data, out / f"{kind}-run", eval_batch=2, **options)
        results[kind] = scores(trainer) | {"first": first_loss(trainer)}
        ours(kind, data[:7], out / f"{kind}-short", max_steps=2, **options).train()  # 4, then 3
    return results
