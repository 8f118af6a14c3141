"""What a release promises of document stores: batches of every layout, style, padding and column.

`python tests/release_documents.py FILE` records it, with the signatures and flags.
"""

import json
import sys
import tempfile
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import release
import zoo
from made import GPT2, store_of
from release import BERT, RESIZE, T5, chat, noisy, sentence

import h5store
import h5store.numpy
from h5store.loaders import (
    HDF5Dataset,
    Mixture,
    RestartableDataLoader,
    calibration_loader,
    evaluation_loader,
)

NUMBERS = range(23)
KEPT = ["score", "count", "checked", "language", "place"]
PADDINGS = {
    ", multiple": {"pad_to_multiple_of": 8},
    ", left": {"padding_side": "left", "pad_to_multiple_of": 4},
}
MEGATRON = Path(__file__).parent / "data" / "token-files" / "documents.idx"


def columns(number):
    return {
        "score": None if number % 7 == 3 else number / 4,
        "count": number % 5,
        "checked": number % 2 == 0,
        "language": None if number % 6 == 5 else ["en", "de", "fr"][number % 3],
        "place": [number, -number],
    }


def stores(folder):
    """Write a document store of each layout, and return them by name."""
    texts = [sentence(n) for n in NUMBERS]
    for seed, name in enumerate(["a.bmp", "b.bmp"]):
        zoo.noise(20 - 7 * seed, 14, seed).save(folder / name)
    answers = [{"prompt": sentence(n, 3), "completion": f" {sentence(n + 2)}"} for n in NUMBERS]
    ids = [list(range(n, 2 * n + 1)) for n in NUMBERS]
    recipes = {
        "text": ([{"text": text} for text in texts], {}),
        "compressed": ([{"text": text[::-1]} for text in texts], {"compress": True}),
        "bert": ([{"text": text} for text in texts], {"tokenizer": BERT}),
        "chat": ([chat(n) for n in NUMBERS], {}),
        "completion": (answers, {}),
        "prompt": ([{"prompt": text} for text in texts], {"task": "prompt"}),
        "unpaired": ([answers[n] | {"label": n % 3 > 0} for n in NUMBERS], {"task": "unpaired"}),
        "preference": (
            [{"prompt": text[:9], "chosen": f" {text}", "rejected": " no"} for text in texts],
            {},
        ),
        "classification": (
            [{"premise": texts[n], "hypothesis": texts[-n], "label": n % 3} for n in NUMBERS],
            {"tokenizer": BERT},
        ),
        "seq2seq": (
            [{"source": texts[n], "target": texts[-n]} for n in NUMBERS],
            {"tokenizer": T5},
        ),
        "tokens": (
            [{"input_ids": run, "logp": [-token / 8 for token in run]} for run in ids],
            {"keep_columns": [*KEPT, "logp"]},
        ),
        "images": (
            [
                chat(n, tag="<image>", images=["ab"[n % 2] + ".bmp"]) if n % 3 == 0 else chat(n)
                for n in NUMBERS
            ],
            {"tokenizer": GPT2, "image_tokens": 4, "chat_template": "plain"},
        ),
    }
    made = {}
    for name, (records, settings) in recipes.items():
        records = [record | columns(n) for n, record in enumerate(records)]
        settings = {"seq_len": None, "keep_columns": KEPT} | settings
        made[name] = store_of(folder / name, records, **settings)
    fields = {"point": ("float32", (2,)), "steps": ("int16", (None,)), "labels": ("int8", (None,))}
    with h5store.Writer(folder / "custom", fields, shard_rows=10) as writer:
        for n in NUMBERS:
            writer.add({"point": [n, 0.5], "steps": range(n % 5), "labels": range(1 + n % 3)})
    made["custom"] = writer.store
    made["megatron"] = h5store.open(MEGATRON, tokenizer=GPT2)
    made["joined"] = h5store.open([made["text"], made["compressed"], made["chat"]])
    return made


def dataset_of(store, style="hf", **options):
    images = {"image_transforms": RESIZE} if store.info()["images"] else {}
    return HDF5Dataset(store, style, **images, **options)


def with_token_values(dataset):
    values = [np.arange(2 * n, dtype="float32").reshape(n, 2) for n in dataset.lengths]
    return dataset.with_columns(top=values, share=np.arange(len(dataset)) / 2)


def unpacked(made):
    """Return datasets of whole documents, which a loader pads."""
    result = {
        name: dataset_of(store, with_index=name in ("prompt", "custom"))
        for name, store in made.items()
    }
    for name in ("text", "prompt", "unpaired", "preference", "classification", "seq2seq"):
        dataset = dataset_of(made[name], columns=KEPT, with_index=True)
        result[f"{name}, columns"] = with_token_values(dataset)
        result[f"{name}, without"] = result[f"{name}, columns"].without("count == 2")
    result["tokens, columns"] = dataset_of(made["tokens"], columns=["logp", "language"])
    result["mlm"] = dataset_of(made["bert"], "mlm", mlm_probability=0.4)
    result["isolated"] = dataset_of(made["chat"], isolate_documents=True)
    result["transform"] = dataset_of(made["chat"], columns=KEPT).with_transform(noisy)
    result["blank image"] = dataset_of(made["images"], blank_image=True)
    result["images, without"] = result["blank image"].without("count == 1")
    text, talk = (dataset_of(made[n], with_index=True, columns=KEPT) for n in ("text", "chat"))
    result["views"] = text.where("score >= 1 and language != 'de'")[::-1] + talk.subsample(5)
    result["split"] = text.split({"a": 0.7, "b": 0.3}, seed=3)["a"]
    result["mixture"] = Mixture({"text": text, "chat": talk}, {"text": 1, "chat": 2}, unit="tokens")
    return result


def unpadded(made):
    """Return datasets whose padding a loader cannot choose, or can only trim."""
    result = {}
    styles = {
        "hf": {},
        "shifted": {"style": "shifted"},
        "last target": {"style": "shifted", "keep_last_target": True},
        "isolated": {"isolate_documents": True},
        "isolated last": {"style": "shifted", "keep_last_target": True, "isolate_documents": True},
        "varlen": {"varlen": True},
        "shifted varlen": {"style": "shifted", "varlen": True, "with_index": True},
    }
    for style, options in styles.items():
        text, talk = dataset_of(made["text"], **options), dataset_of(made["chat"], **options)
        result[f"concat, {style}"] = text.pack(20)
        result[f"megatron concat, {style}"] = dataset_of(made["megatron"], **options).pack(20)
        result[f"seeded concat, {style}"] = text[3:].pack(20, seed=2).without("count == 4")
        if "last" not in style:
            result[f"chat, {style}"] = talk
            result[f"best-fit, {style}"] = talk.pack(128, "best-fit", "drop")
    result["preference, shifted"] = dataset_of(made["preference"], "shifted")
    result["joined concat"] = dataset_of(h5store.open([made["text"], made["compressed"]])).pack(21)
    result["split text"] = dataset_of(made["text"]).pack(16, "best-fit")
    result["mlm rows"] = dataset_of(made["bert"], "mlm").pack(8, "none", "truncate")
    result["image rows"] = dataset_of(made["images"], blank_image=True).pack(64, "best-fit", "drop")
    for name in ("completion", "unpaired", "preference", "classification", "seq2seq"):
        dataset = with_token_values(dataset_of(made[name], columns=KEPT)).without("count == 2")
        result[f"{name} rows"] = dataset.pack(12 if "2" in name else 24, "none", "truncate")
    result["prompt rows"] = dataset_of(made["prompt"], with_index=True).pack(24, "none", "drop")
    for style in ("hf", "varlen", "last target"):
        valued = dataset_of(made["tokens"], columns=[*KEPT, "logp"], **styles[style])
        result[f"concat columns, {style}"] = with_token_values(valued).pack(16)
    result["best-fit columns"] = dataset_of(made["text"], columns=KEPT).pack(32, "best-fit")
    result["varlen columns"] = with_token_values(dataset_of(made["chat"], varlen=True))
    result["varlen transform"] = result["chat, varlen"].with_transform(noisy)
    result["varlen images"] = dataset_of(made["images"], varlen=True, blank_image=True)
    result["packed mixture"] = Mixture(
        {"text": dataset_of(made["text"]).pack(128), "chat": result["best-fit, hf"]}
    )
    return result


def loader_of(dataset, kind=RestartableDataLoader, **options):
    return kind(dataset, 3, shuffle=True, seed=5, rank=1, world_size=2, **options)


def behaviour(made):
    result = {}
    for name, store in made.items():
        result[f"{name}: store"] = store.fingerprint, [store[i] for i in range(len(store))]
    documents, others = unpacked(made), unpadded(made)
    for name, dataset in (documents | others).items():
        loader = loader_of(dataset)
        result[f"{name}: epochs"] = dataset.fingerprint, [*loader, *loader]
        result[f"{name}: samples"] = [dataset[1], dataset.collate([dataset[0], dataset[2]])]
        trim = "varlen" not in name and name != "custom"
        once = evaluation_loader(dataset, 4, rank=2, world_size=3, trim_padding=trim)
        result[f"{name}: evaluation"] = list(once)
    for name, dataset in documents.items():
        for padding, options in PADDINGS.items():
            result[f"{name}{padding}: epochs"] = list(loader_of(dataset, **options))
    for name in ("text", "chat"):
        chosen = calibration_loader(made[name], num_samples=5, seq_len=12, batch_size=2)
        result[f"{name}: calibration"] = list(chosen)
        rows = h5store.numpy.Dataset(made[name], columns=KEPT).pack(128, "best-fit", "drop")
        result[f"{name}: numpy"] = list(loader_of(rows, h5store.numpy.Loader))
    return result


def runs(made):
    """Return a new loader for each kind of state."""
    text, talk = dataset_of(made["text"]), dataset_of(made["chat"])
    rows = text.where("count > 0").pack(16, seed=1).without("count == 3")
    sources = {"text": rows, "more": dataset_of(made["compressed"]).pack(16)}
    return {
        "grouped": loader_of(talk, group_by_length=True),
        "window": loader_of(text.pack(16), shuffle_window=1),
        "without": loader_of(rows, permute_batch=True),
        "split rows": loader_of(text.pack(16).split({"a": 0.8, "b": 0.2}, by="sample")["a"]),
        "mixture": loader_of(Mixture(sources, {"text": 2, "more": 1}, schedule={20: {"text": 1}})),
    }


def states(made):
    """Return a state of each run from within its first epoch, and the batches that followed."""
    result = {}
    for name, loader in runs(made).items():
        list(islice(loader, 2))
        loader.skip(3)
        result[name] = loader.state_dict(), [*loader, *loader]
    return result


def recorded(value, change=dict):
    """Do `release.recorded`, whatever the order of a batch's keys."""
    return release.recorded(value, lambda batch: dict(sorted(change(batch).items())))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        made = stores(Path(scratch))
        parts = {"behaviour": behaviour(made), "states": states(made)}
    parts = {
        part: {name: recorded(value) for name, value in values.items()}
        for part, values in parts.items()
    }
    sections = []
    for part, values in (
        {"signatures": release.signatures(), "flags": release.flags()} | parts
    ).items():
        lines = ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in values.items())
        sections.append(f'"{part}": {{\n{lines}\n}}')
    Path(sys.argv[1]).write_text("{" + ",\n".join(sections) + "}\n")
