"""Shards in Model Zoo's format, written with plain h5py."""

import json

import h5py
import numpy as np
from PIL import Image

CAUSAL = ["input_ids", "attention_mask", "labels"]
VSL = [*CAUSAL, "attention_span", "position_ids"]
LLAVA = ["text_input_ids", "loss_mask", "labels", "key_padding_mask", "token_modality_idx"]
PAD = 256


def shard(path, **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs["n_examples"] = len(datasets["data"])
        for name, values in datasets.items():
            values = np.asarray(values)
            dtype = h5py.string_dtype() if values.dtype == object else values.dtype
            packed = {"chunks": (1, *values.shape[1:]), "compression": "gzip"}
            wanted = values.ndim > 1 and len(values)
            file.create_dataset(name, data=values, dtype=dtype, **(packed if wanted else {}))


def folder_of(folder, data, features=CAUSAL, shard_rows=1000, processing=None, **params):
    """Write rows as numbered shards, and a data_params.json unless `features` is None."""
    data = np.asarray(data, np.int32)
    for number, start in enumerate(range(0, len(data), shard_rows)):
        shard(folder / f"output_chunk_{number:04d}.h5", data=data[start : start + shard_rows])
    if features:
        known = {"huggingface_tokenizer": "bytes", "pad_id": PAD, "eos_id": PAD, "vocab_size": 257}
        params |= {"features": features, "processing": known | (processing or {})}
        (folder / "data_params.json").write_text(json.dumps(params))
    return folder


def counting(rows, width=8, start=0):
    """Full rows of three features. Row i starts with the token `start` + i."""
    ids = start + np.arange(rows)[:, None] + np.arange(width)
    return np.stack([ids, np.ones_like(ids), ids + 1], axis=1).astype(np.int32)


def llava_folder(folder, paths, width=12):
    """Write a row for each list of image paths, with 4 slots an image, and images/ beside it."""
    most = max(1, *map(len, paths))
    data, names = (
        np.zeros((len(paths), 5, width), np.int32),
        np.full((len(paths), most), "None", "O"),
    )
    for row, some in enumerate(paths):
        tokens = [row + 1, *[PAD] * 4 * len(some), 7, 8, 9]
        size = len(tokens) - 1
        data[row, [0, 2]], data[row, 3, size:] = PAD, 1
        data[row, 0, :size], data[row, 2, :size] = tokens[:-1], tokens[1:]
        data[row, 1, size - 2 : size] = data[row, 4, 1 : 1 + 4 * len(some)] = 1
        names[row, : len(some)] = some
    folder_of(folder, data, LLAVA, processing={"vocab_size": 258})
    shard(folder / "output_chunk_0000.h5", data=data, img_path=names)
    (folder / "images").mkdir()
    for seed, name in enumerate(["a.png", "b.png"]):
        noise(20 + 4 * seed, 14, seed).save(folder / "images" / name)
    return folder


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))
