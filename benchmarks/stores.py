"""h5store's stores, from the ordinary one to those of 10^10 samples."""

import os
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks import corpus, system


def prepare(run, inputs, out, *flags, tokenizer=corpus.GPT2, seq_len=corpus.SEQ_LEN):
    """Run the command as a user would, on a warm input."""
    settings = ["--tokenizer", corpus.tokenizer(run, tokenizer)]
    if seq_len:
        settings += ["--seq-len", seq_len]
    system.warm(inputs)
    command = "prepare", *corpus.paths(inputs), "--out", out, "--workers", 2, *settings, *flags
    return run.process("h5store", "-m", "h5store", *command)


def main(run):
    """The large text, which all loading is measured on."""
    return run.made("stores/main", lambda out: prepare(run, corpus.large(run), out, "--compact"))


def records(store):
    """Yield each shard's records, read by plain h5py."""
    import h5py

    for path in sorted(Path(store).glob("*.h5")):
        with h5py.File(path) as file:
            yield file["samples"][:]


def rewrite(run, out, rows):
    """Write the main store again as one task, keeping these rows of each shard."""
    import h5store
    from h5store.core.samples import ORIGINS, Column, Fields
    from h5store.shards.writer import new_store
    from h5store.storage.locations import folder_at

    store = h5store.open(main(run))
    found = store.manifest
    with new_store(folder_at(out), found, False, inputs=found.inputs) as writer:
        for first, stop in pairwise(store.shards.edges.tolist()):
            kept = np.arange(first, stop)[rows]
            ones = np.ones(len(kept), np.int64)
            origins = {ORIGINS: Column(ones.cumsum(), ones > 0, ones)}
            writer.write(store.read(kept, Fields())._replace(columns=origins))


def full_shard(run):
    """A store whose first shard is as large as shards get."""
    return run.made("stores/shard", lambda out: rewrite(run, out, slice(None)))


def listed(run, out, *, shards=None, samples=None, source=None):
    """Make a store of many shards, each with its own entry and a link to one full shard."""
    from h5store.format import manifest

    source = source or full_shard(run)
    found = manifest.load((source / manifest.NAME).read_bytes(), str(source))
    shard, entries = found.shards[0], []
    out.mkdir(exist_ok=True)
    target = os.path.relpath(source / shard.name, out)
    for task in range(shards or -(-samples // shard.rows)):
        entries.append(shard.model_copy(update={"name": f"shard-{task:06d}-00000-{shard.hash}.h5"}))
        (out / entries[-1].name).symlink_to(target)
    (out / manifest.NAME).write_bytes(
        manifest.dump(found.model_copy(update={"shards": (*entries,)}))
    )


def huge_size(run):
    return 10**6 if run.quick else 10**10
