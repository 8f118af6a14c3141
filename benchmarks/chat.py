"""Preparing conversations with assistant-only masks, as a whole process with 2 workers."""

import os
import zlib

import numpy as np

from benchmarks import corpus, prepare, report, stores, system
from benchmarks.corpus import SEQ_LEN
from benchmarks.measuring import Failure

_DOCUMENTS = "h5store documents"  # unpadded, as the peer's rows are
# SmolLM2's text, with the marks that transformers needs for a mask. h5store gets the original.
_MARKED = """\
{% if messages[0].role != 'system' %}<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
{% endif %}
{% for turn in messages %}<|im_start|>{{ turn.role }}
{% if turn.role == 'assistant' %}{% generation %}{{ turn.content }}<|im_end|>{% endgeneration %}
{% else %}{{ turn.content }}<|im_end|>{% endif %}

{% endfor %}"""


def measure(run):
    inputs, tokenizer = corpus.conversations(run), corpus.tokenizer(run, corpus.SMOLLM)

    def timed(name):
        out, before = run.scratch("out"), _cpu_seconds()
        if name == "h5store":
            usage = stores.prepare(run, inputs, out, "--overlong", "drop", tokenizer=corpus.SMOLLM)
        elif name == _DOCUMENTS:
            usage = stores.prepare(run, inputs, out, tokenizer=corpus.SMOLLM, seq_len=None)
        else:
            system.warm(inputs)
            usage = run.call(name, datasets, inputs, tokenizer, out)
        return usage | {"cpu_seconds": _cpu_seconds() - before} | _digest(readers[name](out))

    readers = {"h5store": _h5store_rows, _DOCUMENTS: _h5store_documents, "datasets": _datasets_rows}
    found = report.agreed(run.compare("chat", list(readers), timed))
    if "error" in found[_DOCUMENTS]:
        raise Failure(f"as documents, {found[_DOCUMENTS]['error']}")
    for ours, form in (("h5store", ""), (_DOCUMENTS, ", as documents")):
        pair = {"h5store": found[ours], "datasets": found["datasets"]}
        title = f"Prepare {system.size(inputs) / 1e6:.0f} MB of chat{form}"
        yield from report.against(title, "s", pair, "process_seconds", {"datasets": 5})
        yield from report.against(f"{title}, CPU time", "s", pair, "cpu_seconds")


def _cpu_seconds():
    """Of all processes that have ended, with their workers."""
    times = os.times()
    return times.children_user + times.children_system


def datasets(inputs, tokenizer, out):
    from datasets import Features, List, Value, load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    features = Features(input_ids=List(Value("uint16")), assistant_masks=List(Value("uint8")))

    def rows(batch):
        found = tokenizer.apply_chat_template(
            batch["messages"], chat_template=_MARKED, return_assistant_tokens_mask=True
        )
        return {name: [row for row in found[name] if len(row) <= SEQ_LEN] for name in features}

    load_dataset("json", data_files=corpus.paths(inputs), split="train", cache_dir=out).map(
        rows,
        batched=True,
        num_proc=2,
        remove_columns="messages",
        features=features,
        cache_file_name=f"{out}/mapped.arrow",
    )


def _h5store_rows(out):
    for part in stores.records(out):
        for row in part:
            yield (
                row["input_ids"][: row["length"]],
                np.unpackbits(row["loss_mask"])[: row["length"]],
            )


def _h5store_documents(out):
    import h5store

    store = h5store.open(out)
    for document in map(store.__getitem__, range(len(store))):
        if document["length"] <= SEQ_LEN:
            yield document["input_ids"], document["loss_mask"]


def _datasets_rows(out):
    for batch in prepare.mapped_batches(out):
        for ids, mask in zip(batch["input_ids"], batch["assistant_masks"], strict=True):
            yield ids.values.to_numpy(), mask.values.to_numpy()


def _digest(rows):
    crc = targets = 0
    for ids, mask in rows:
        crc, targets = zlib.crc32(mask, zlib.crc32(ids, crc)), targets + int(mask.sum())
    return {"output": f"{targets} targets with CRC {crc:08x}"}
