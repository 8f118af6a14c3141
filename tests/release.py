"""What a release promises, as plain data: signatures, flags, fingerprints and batches.

A record is made once, on the release itself, and test_release.py holds every later version to it.
This file has the cases of rows, and release_documents.py those of documents.
"""

import importlib
import inspect

import numpy as np
import xxhash
import zoo
from made import GPT2, command, store_of

import h5store
from h5store.loaders import (
    HDF5Dataset,
    LlavaHDF5MapDataProcessor,
    Mixture,
    RestartableDataLoader,
    calibration_loader,
    evaluation_loader,
)
from h5store.modelzoo import export_store, import_store

PUBLIC_MODULES = [
    "h5store",
    "h5store.preprocess",
    "h5store.modelzoo",
    "h5store.numpy",
    "h5store.loaders",
    "h5store.loaders.huggingface",
    "h5store.loaders.lightning",
]
BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
WORDS = ["river", "stone", "of", "the", "quiet", "lamp", "and", "seven", "north", "bread", "sings"]
CUT = {"packing": "none", "overlong": "truncate"}
RESIZE = [{"name": "resize", "size": [4, 6]}]
RANDOM_CROP = [
    {"name": "random_resized_crop", "size": 5},
    {"name": "to_tensor"},
    {"name": "random_horizontal_flip"},
    {"name": "center_crop", "size": [7, 4]},
    {"name": "normalize", "mean": [0.4, 0.5, 0.6], "std": 0.3},
]


def parameters(function):
    """Return each parameter's name, kind and default."""
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def own_members(cls):
    """Return the public members that h5store defines on a class, inherited ones included."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("h5store")]
    names = {name for base in bases for name in vars(base) if not name.startswith("_")}
    return sorted(name for name in names if not name.startswith("model_"))


def signatures():
    """Return the parameters of each public function and method, and None for other names."""
    result = {}
    for module_name in PUBLIC_MODULES:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            value, path = getattr(module, name), f"{module_name}.{name}"
            if not inspect.isclass(value):
                result[path] = parameters(value)
            elif hasattr(value, "model_fields"):
                result |= {f"{path}.{field}": None for field in value.model_fields}
            else:
                result[path] = parameters(value.__init__)
                for member in own_members(value):
                    method = getattr(value, member)
                    result[f"{path}.{member}"] = parameters(method) if callable(method) else None
    return result


def flags():
    """Return the flags of each command, as its help lists them."""
    names = ["prepare", "info", "show", "verify", "report", "trace", "import", "export", "demo"]
    listed = {}
    for name in names:
        lines = command(name, "--help").stdout.splitlines()
        columns = [line.strip().split("  ")[0] for line in lines if line.startswith("  -")]
        words = " ".join(columns).replace(",", " ").split()
        listed[name] = sorted(word for word in words if word.startswith("-"))
    return listed


def sentence(number, most=9):
    return " ".join(WORDS[(number * 7 + n * n) % len(WORDS)] for n in range(1 + number * 5 % most))


def chat(number, **more):
    said = {"user": more.pop("tag", "") + sentence(number, 4), "assistant": sentence(number + 1, 6)}
    return {"messages": [{"role": role, "content": text} for role, text in said.items()]} | more


def stores(folder):
    """Write a store of each layout and packing, and return them by name."""
    numbers = range(23)
    texts = [sentence(n) for n in numbers]
    chats = [chat(n) for n in numbers]
    answers = [{"prompt": sentence(n, 3), "completion": f" {sentence(n + 2)}"} for n in numbers]
    pairs = [{"prompt": texts[n][:9], "chosen": f" {texts[n]}", "rejected": " no"} for n in numbers]
    classes = [{"premise": texts[n], "hypothesis": texts[-n], "label": n % 3} for n in numbers]
    targets = [{"source": texts[n], "target": texts[-n]} for n in numbers]
    for seed, name in enumerate(["a.bmp", "b.bmp"]):  # the same bytes under any zlib
        zoo.noise(20 - 7 * seed, 14, seed).save(folder / name)
    shown = [
        chat(n, tag="<image>", images=["ab"[n % 4 // 3] + ".bmp"]) if n % 3 == 0 else chat(n)
        for n in numbers
    ]
    recipes = {
        "concat": (texts, {}),
        "compact": (texts, {"compact": True, "seq_len": 21}),
        "best-fit text": (texts, {"packing": "best-fit", "seq_len": 32}),
        "truncated text": (texts, CUT | {"tokenizer": BERT, "seq_len": 8}),
        "chat": (chats, {"seq_len": 64, "overlong": "drop"}),
        "best-fit chat": (chats, {"seq_len": 128, "packing": "best-fit"}),
        "completion": (answers, {"seq_len": 32, "overlong": "truncate"}),
        "tokens": ([{"input_ids": list(range(n, 2 * n + 1))} for n in numbers], {}),
        "preference": (pairs, {"seq_len": 32, "overlong": "truncate"}),
        "classification": (classes, {"tokenizer": BERT, "seq_len": 12}),
        "seq2seq": (targets, {"tokenizer": T5, "target_seq_len": 6, "overlong": "truncate"}),
        "images": (shown, {"tokenizer": GPT2, "seq_len": 32, "image_tokens": 4}),
    }
    recipes["images"][1].update(chat_template="plain", overlong="drop")
    made = {name: store_of(folder / name, data, **more) for name, (data, more) in recipes.items()}
    fields = {"point": ("float32", (3,)), "pixels": ("uint8", (2, 2)), "label": ("int8", ())}
    with h5store.Writer(folder / "custom", fields, shard_rows=10) as writer:
        for n in numbers:
            writer.add({"point": [n, 0.5, -n], "pixels": [[n, 1], [2, 3]], "label": n % 5})
    made["custom"] = writer.store
    for name in ("concat", "best-fit chat", "preference"):
        made[f"exported {name}"] = export_store(made[name], folder / f"exported {name}")
        made[f"imported {name}"] = import_store(made[f"exported {name}"], folder / f"in {name}")
    zoo.shard(folder / "corpus" / "a.h5", data=np.arange(100, dtype=np.int32))
    made["corpus"] = h5store.open(folder / "corpus", seq_len=8)
    made["joined"] = h5store.open([made["concat"], made["tokens"]])
    made["seq_len"] = h5store.open(folder / "concat", seq_len=24)
    return made


def noisy(sample, rng):
    return sample | {"input_ids": sample["input_ids"] + int(rng.integers(3)), "extra": 1.5}


def datasets(made, folder):
    """Return a dataset for each layout and style, and for each kind of view."""
    result = {name: HDF5Dataset(store) for name, store in made.items() if name != "images"}
    styles = {
        "shifted": {"style": "shifted"},
        "isolated": {"isolate_documents": True},
        "not isolated": {"isolate_documents": False, "with_index": True},
        "shifted isolated": {"style": "shifted", "isolate_documents": True},
        "varlen": {"varlen": True},
        "shifted varlen": {"style": "shifted", "varlen": True, "with_index": True},
    }
    for name in ("concat", "chat", "best-fit chat", "seq_len", "corpus", "exported best-fit chat"):
        result |= {f"{name}, {s}": HDF5Dataset(made[name], **more) for s, more in styles.items()}
    for name in ("preference", "imported preference"):
        result[f"{name}, shifted"] = HDF5Dataset(made[name], "shifted")
    result["mlm"] = HDF5Dataset(made["truncated text"], "mlm", mlm_probability=0.4)
    images = {"image_transforms": RESIZE, "blank_image": True}
    result["images"] = HDF5Dataset(made["images"], **images)
    result["images, varlen"] = HDF5Dataset(made["images"], varlen=True, **images)
    result["images, random"] = HDF5Dataset(made["images"], image_transforms=RANDOM_CROP)
    web = HDF5Dataset(made["concat"], with_index=True)
    result["split"] = web.split({"a": 0.7, "b": 0.3}, seed=3, by="sample")["a"]
    result["views"] = web.subsample(9, seed=1) + web[::-3] + web.subset("0.1-0.5").select([2, 0])
    result["transform"] = web.with_transform(noisy)
    result["transform, varlen"] = result["concat, varlen"].with_transform(noisy)
    ids, zoo_rows = (HDF5Dataset(made[n], with_index=True) for n in ("tokens", "exported concat"))
    result["mixture"] = Mixture({"web": web, "ids": ids[2:]}, {"web": 1, "ids": 2})
    result["mixture, unlike"] = Mixture({"web": web, "zoo": zoo_rows}, schedule={9: {"zoo": 1}})
    result["mixture, transform"] = result["mixture"].with_transform(noisy)
    return result


def summary(batches):
    """Return the keys of the first batch, and a hash of every value's type, shape and content."""
    hasher, batches = xxhash.xxh3_64(), list(batches)
    for batch in batches:
        for name, value in batch.items():
            hasher.update(f"{name} {described(name, value)}".encode())
    return f"{' '.join(batches[0])}: {hasher.hexdigest()}"


def described(name, value):
    if isinstance(value, list):
        return f"[{', '.join(described(name, entry) for entry in value)}]"
    if name.startswith("max_length_"):  # a tensor from documents in 0.2.0, and else an int
        value = int(value)
    kind = getattr(value, "dtype", type(value).__name__)
    return f"{kind} {np.shape(value)} {np.asarray(value).tolist()}"


def behaviour(folder):
    """Return the fingerprints, rows, batches and states of the stores and datasets above.

    A list holds batches, of which a record keeps the `summary`.
    """
    made, result = stores(folder), {}
    for name, store in made.items():
        result[f"{name}: store"] = store.fingerprint, [store[i] for i in range(len(store))]
    for name, dataset in datasets(made, folder).items():
        loader = RestartableDataLoader(dataset, 3, shuffle=True, seed=5, rank=1, world_size=2)
        result[f"{name}: epochs"] = dataset.fingerprint, [*loader, *loader]
        result[f"{name}: state"] = loader.state_dict()["checksum"]
        result[f"{name}: samples"] = [dataset[1], dataset.collate([dataset[0], dataset[2]])]
        if name != "custom":
            once = evaluation_loader(dataset, 4, rank=2, world_size=3, trim_padding=True)
            result[f"{name}: evaluation"] = list(once)
    for name in ("concat", "chat"):
        chosen = calibration_loader(made[name], num_samples=5, seq_len=12, batch_size=2)
        result[f"{name}: calibration"] = list(chosen)
    texts = [sentence(n) for n in range(23)]
    for full in (False, True):
        chosen = calibration_loader(texts, "bytes", num_samples=5, seq_len=12, full_rows=full)
        result[f"calibration, full_rows={full}"] = list(chosen)
    zoo.llava_folder(folder / "llava", [["a.png"], [], ["b.png"], [], ["a.png"]])
    config = {"data_dir": folder / "llava", "img_data_dir": folder / "llava" / "images"}
    config |= {"batch_size": 2, "transforms": RESIZE, "pad_last": True, "drop_last": False}
    result["llava"] = list(LlavaHDF5MapDataProcessor(config).create_dataloader())
    return result


def recorded(value, change=dict):
    """Return a case's result as a record holds it, after a `change` of each batch."""
    if isinstance(value, tuple):
        return [recorded(part, change) for part in value]
    return summary(map(change, value)) if isinstance(value, list) else value
