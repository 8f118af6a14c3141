"""Stores of very many documents: the first batch of `concat`, a run's plan, and a filter."""

import json
import time

import numpy as np

from benchmarks import readers, report, stores, system
from benchmarks.corpus import BATCH, SEQ_LEN

_VOCABULARY = 1 << 15
_MEAN_LENGTH = 270
_WRITE_TOKENS, _WRITE_DOCUMENTS = 1 << 22, 100_000
_LANGUAGES = np.array(["en", "de", "fr", "zh-Hans", "pt-BR"], object)
_FILTERS = {
    "a number": "score >= 3",
    "distinct strings": "url != 'https://example.org/pages/7'",
    "three conditions": "score >= 3 and language in ('en', 'de') and tokens <= 8",
}


def measure(run):
    size = stores.huge_size(run)
    shard = run.made("stores/document-shard", lambda out: _one_shard(out, 1 if run.quick else 64))
    huge = run.made(
        "stores/documents-huge", lambda out: stores.listed(run, out, samples=size, source=shard)
    )
    system.warm(shard)
    runs = run.compare("documents", ["h5store"], lambda name: run.call(name, first_batch, huge))
    title = f"Open {report.power(size)} documents, first batch of concat"
    yield report.row(title, "s", runs["h5store"]["seconds"], under=1)
    yield report.row(title, "MB", runs["h5store"]["mb"], under=50)

    tokens = 10**8 if run.quick else 10**13
    file = run.made("stores/run", lambda out: _run_file(run, out, shard, tokens)) / "run.yaml"
    runs = run.compare(
        "plan", ["h5store"], lambda name: run.process(name, "-m", "h5store", "plan", file)
    )
    title = f"plan, 100 sources and {report.power(tokens)} tokens of concat in two lengths"
    yield report.row(title, "s", runs["h5store"]["process_seconds"], under=5)

    count = 10**5 if run.quick else 10**7
    folder = run.made("stores/columns", lambda out: _with_columns(out, count))
    system.warm(folder)
    names = {f"h5store {kind}": kind for kind in _FILTERS}
    runs = run.compare("where", names, lambda name: run.call(name, filtered, folder, names[name]))
    for name, kind in names.items():
        title = f"where over {report.power(count)} documents, {kind}"
        yield report.row(title, "s", runs[name]["seconds"], under=2)


def _run_file(run, out, shard, tokens):
    sources = {str(number): {"path": str(number)} for number in range(100)}
    for name in sources:
        stores.listed(run, out / name, samples=tokens // 90 // _MEAN_LENGTH, source=shard)
    stages = [
        {"tokens": tokens // 100, "seq_len": SEQ_LEN, "global_batch_size": 64},
        {"tokens": tokens * 90 // 100, "global_batch_size": 512},
        {"tokens": tokens * 9 // 100, "seq_len": 4 * SEQ_LEN, "global_batch_size": 128},
    ]
    (out / "run.yaml").write_text(json.dumps({"sources": sources, "stages": stages}))


def first_batch(folder):
    """Seconds and MB from before the store is opened to its first shuffled batch."""
    readers.imported("h5store")
    from h5store.loaders import HDF5Dataset

    with system.Peak(system.private_mb, 0.002) as memory:
        start = time.perf_counter()
        batch = next(iter(readers.h5store(HDF5Dataset(folder, seq_len=SEQ_LEN), 0)))
        seconds = time.perf_counter() - start
    ids = batch["input_ids"].numpy()
    if ids.shape != (BATCH, SEQ_LEN) or (ids % SEQ_LEN != np.arange(SEQ_LEN)).any():
        raise ValueError("a batch has a row that is not the store's")
    return {"seconds": seconds, "mb": memory.value - memory.first}


def filtered(folder, kind):
    """Seconds to open the store and filter it. The choice is then checked against numpy's."""
    from h5store.opening import open_store
    from h5store.views.view import View
    from h5store.views.where import where

    start = time.perf_counter()
    view = where(View(open_store(folder)), _FILTERS[kind])
    seconds = time.perf_counter() - start
    count = len(view.store)
    lengths, scores, languages = _values(count)
    wanted = {
        "a number": scores >= 3,
        "distinct strings": np.arange(count) != 7,
        "three conditions": (scores >= 3) & (languages < 2) & (lengths <= 8),
    }
    if not np.array_equal(view.rows(np.arange(view.size)), np.flatnonzero(wanted[kind])):
        raise ValueError("the filter chose other documents")
    return {"seconds": seconds}


def new_store(out):
    from h5store.core.schema import TEXT, Schema, TokenizerInfo
    from h5store.shards import writer
    from h5store.storage.folder import Folder

    tokenizer = TokenizerInfo(name="counting", fingerprint="", vocab_size=_VOCABULARY, pad_id=0)
    fields = TEXT.fields("uint16", [1])
    schema = Schema(layout="text", fields=fields, tokenizer=tokenizer, unit="documents")
    return writer.new_store(Folder(str(out)), schema, False)


def counting(lengths, columns):
    """Make documents whose tokens count upwards, so that any row can be checked."""
    from h5store.core.samples import TARGET, Column, Samples, Tokens

    tokens = Tokens.of(np.arange(lengths.sum()) % _VOCABULARY, lengths, TARGET)
    kept = {name: Column(values, np.ones(len(lengths), bool)) for name, values in columns.items()}
    return Samples((tokens,), {}, [], kept)


def _one_shard(out, writes):
    """64 writes make a shard as large as shards get."""
    random = np.random.default_rng(0)
    cuts = random.choice(_WRITE_TOKENS - 1, _WRITE_TOKENS // _MEAN_LENGTH, replace=False) + 1
    documents = counting(np.diff(np.sort(cuts), prepend=0, append=_WRITE_TOKENS), {})
    with new_store(out) as writer:
        for _ in range(writes):
            writer.write(documents)


def _values(count):
    """Return each document's length, score and number of its language."""
    random = np.random.default_rng(0)
    languages = random.integers(0, len(_LANGUAGES), count)
    return random.integers(1, 12, count), random.random(count) * 5, languages


def _with_columns(out, count):
    lengths, scores, languages = _values(count)
    with new_store(out) as writer:
        for first in range(0, count, _WRITE_DOCUMENTS):
            part = slice(first, first + _WRITE_DOCUMENTS)
            urls = [f"https://example.org/pages/{number}" for number in range(count)[part]]
            columns = {"score": scores[part], "language": _LANGUAGES[languages[part]]}
            writer.write(counting(lengths[part], columns | {"url": np.array(urls, object)}))
            writer.flush()  # `prepare` too ends a shard with each task
