"""Model Zoo's gzip shards: read its own way, read in place, and imported."""

import json

import numpy as np

from benchmarks import formats, load, readers, report
from benchmarks.corpus import GPT2, SEQ_LEN

_SHARDS = 24  # of 1,024 rows: more than h5py reads in a timing, so its chunk cache cannot help
_EOS = 50256


def measure(run):
    gzipped = run.made(f"{formats.shelf(run)}/modelzoo", lambda out: _write_shards(run, out))
    command = "-m", "h5store", "import", gzipped, "--out"
    imported = run.made("stores/imported", lambda out: run.process("h5store", *command, out))

    def speed(name):
        reader = name.removesuffix(" imported")
        return load.warm_speed(run, reader, gzipped if reader == name else imported)

    found = run.compare("modelzoo", ["h5store", "h5store imported", "h5py"], speed)
    for name, how, target in ("h5store", "in place", 1), ("h5store imported", "imported", 10):
        pair, title = {"h5store": found[name], "h5py": found["h5py"]}, f"Model Zoo shards, {how}"
        yield from report.against(title, load.UNIT, pair, "speed", {"h5py": target})


def _write_shards(run, out):
    """As Model Zoo writes them: int32, shifted labels, a row to a chunk, gzip level 4."""
    import h5py

    rows = readers.mapped(formats.folder(run, "memmap"))[: _SHARDS * 1024]
    for number, ids in enumerate(np.array_split(rows, _SHARDS)):
        labels = np.column_stack([ids[:, 1:], np.full(len(ids), _EOS)])
        data = np.stack([ids, np.ones_like(ids), labels], 1).astype(np.int32)
        with h5py.File(out / f"output_chunk_0_{number}.h5", "w") as file:
            file.attrs["n_examples"] = len(data)
            file.create_dataset("data", data=data, chunks=(1, 3, SEQ_LEN), compression="gzip")
    processing = {"huggingface_tokenizer": GPT2, "max_seq_length": SEQ_LEN}
    params = {
        "features": ["input_ids", "attention_mask", "labels"],
        "processing": processing | {"eos_id": _EOS, "pad_id": _EOS, "vocab_size": _EOS + 1},
        "setup": {"mode": "pretraining"},
    }
    (out / "data_params.json").write_text(json.dumps(params))
