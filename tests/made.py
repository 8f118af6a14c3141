"""Small stores and files for the tests."""

import functools
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import h5store
from h5store.core.samples import TARGET, Column, Fields, Samples, Tokens
from h5store.core.schema import LAYOUTS, Schema, TokenizerInfo
from h5store.format.manifest import InputFile, Manifest
from h5store.preprocess import prepare
from h5store.shards.document_writer import DocumentWriter
from h5store.storage.folder import WORK, Folder
from h5store.storage.publish import publish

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


def document_schema(layout="text", dtype="uint16", token_types=False, **more):
    """Return the schema of documents of byte tokens, where 256 is EOS and padding."""
    tokenizer = TokenizerInfo(name="bytes", fingerprint="", vocab_size=257, pad_id=256, eos_id=256)
    fields = LAYOUTS[layout].fields(dtype, [1] * len(LAYOUTS[layout].sequences), token_types)
    return Schema(layout=layout, fields=fields, unit="documents", **{"tokenizer": tokenizer} | more)


def column_of(values, ragged=False):
    """Make a column of a list of values, with None for a null."""
    valid = np.array([value is not None for value in values], bool)
    given = [value for value in values if value is not None]
    if ragged and given:
        counts = np.array([0 if value is None else len(value) for value in values], np.int64)
        return Column(np.concatenate(given), valid, counts)
    if given and isinstance(given[0], str):
        return Column(np.array([value or "" for value in values], object), valid)
    given = np.array(given)
    filled = np.zeros((len(values), *given.shape[1:]), given.dtype)
    filled[valid] = given
    return Column(filled, valid)


def in_memory(ids, second=None, masks=None, marks=None, images=(), columns=None, per_token=None):
    """Make Samples of lists of ids. `second` has the second sequence of each, if there is one.

    `masks` are those of the first sequence. By default every token is a target.
    """
    sequences = [
        Tokens.of(np.concatenate([[], *lists]), list(map(len, lists)), TARGET)
        for lists in ([ids] if second is None else [ids, second])
    ]
    if masks is not None:
        sequences[0].flags[:] = np.concatenate([[], *masks])
    marks = {"line": range(1, len(ids) + 1)} | (marks or {})
    kept = {name: column_of(values) for name, values in (columns or {}).items()}
    kept |= {name: column_of(values, True) for name, values in (per_token or {}).items()}
    marks = {name: np.array(values, np.int64) for name, values in marks.items()}
    return Samples(tuple(sequences), marks, [tuple(some) for some in images], kept)


def documents_of(folder, ids, schema=None, compress=False, shard_tokens=None, **content):
    """Write a document store, whose document i comes from line i + 1 of made.jsonl.

    `ids` and `content` go to `in_memory`. Or `ids` is a list of Samples, one for each write.
    """
    batches = ids if isinstance(ids[0], Samples) else [in_memory(ids, **content)]
    schema, place = schema or document_schema(), Folder(str(folder))
    writer = DocumentWriter(place, schema, compress=compress, shard_tokens=shard_tokens)
    for batch in batches:
        writer.write(batch)
    writer.flush()
    inputs = [InputFile(path="made.jsonl", size=0, lines=sum(b.size for b in batches), hash="")]
    about = {"compress": compress, "columns": writer.columns, "inputs": inputs}
    publish(place, Manifest.of(schema, writer.shards, **about), True)
    place.remove(WORK)
    return h5store.open(folder)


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


def read(store, indices=None, **fields):
    """Read some samples of a source, or all of them."""
    indices = np.arange(len(store)) if indices is None else np.array(indices, np.int64)
    return store.read(indices, Fields(**fields))


def ids_of(store, indices=None):
    """Return the ids of some samples, or of all, without padding."""
    [tokens] = read(store, indices).sequences
    return [part.tolist() for part in np.split(tokens.ids, tokens.starts[1:])]


def column(store, name, indices=None):
    return read(store, indices, tokens=False, columns={name: store.column_info(name)}).columns[name]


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


def trl_templates():
    """Return the folder of the chat templates that TRL ships, or skip where it is missing."""
    return Path(pytest.importorskip("trl").__file__).with_name("chat_templates")
