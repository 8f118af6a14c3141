"""Small stores and files for the tests."""

import functools
import json
import subprocess
import sys
import warnings

import numpy as np

import h5store
from h5store.preprocess import prepare

GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def jsonl(path, records):
    """Write records, or texts, as JSON lines."""
    records = [{"text": one} if isinstance(one, str) else one for one in records]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def store_of(folder, records, **settings):
    """Prepare records, or texts, from `folder`.jsonl. Byte tokens and rows of 16 by default."""
    source = jsonl(folder.with_suffix(".jsonl"), records)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return prepare(source, folder, **{"tokenizer": "bytes", "seq_len": 16} | settings)


def numbers(folder, count, start=0, shard_rows=None):
    """Write a store whose row i holds `value` = start + i."""
    with h5store.Writer(folder, {"value": ("int64", ())}, shard_rows=shard_rows) as writer:
        writer.add_batch({"value": np.arange(start, start + count)})
    return writer.store


def command(*arguments, **options):
    """Run the real command, and return the finished process."""
    line = [sys.executable, "-m", "h5store", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, **options)


def documents(store):
    """Return the ids of each document, or piece of one, in stored order."""
    rows = [store[row] for row in range(len(store))]
    ids = np.concatenate([row["input_ids"][: row["length"]] for row in rows])
    starts = np.concatenate([row["doc_start"][: row["length"]] for row in rows])
    return [part.tolist() for part in np.split(ids, np.flatnonzero(starts)[1:])]


def targets(store, row, prefix=""):
    """Return the text of each run of targets in a row."""
    sample = store[row]
    edges = np.flatnonzero(np.diff(sample[f"{prefix}loss_mask"], prepend=0, append=0))
    return [store.decode(sample[f"{prefix}input_ids"][a:b]) for a, b in edges.reshape(-1, 2)]


def summary(store):
    return store.info()["summary"]


@functools.cache
def pretrained(name):
    """Return a real tokenizer that the tests share, so none may change it."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)
