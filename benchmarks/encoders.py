"""WordPiece and Unigram: tokenizing alone, and preparing as a process with 2 workers."""

import functools
import itertools
import json
import os
import shutil
import time

import numpy as np

from benchmarks import corpus, prepare, report, stores, system
from benchmarks.corpus import SEQ_LEN

# Each with its target against transformers' batch call.
_TOKENIZERS = {
    "BERT": ("google-bert/bert-base-uncased", 10),
    "T5": ("google-t5/t5-small", 4),
    "XLM-R": ("FacebookAI/xlm-roberta-base", 4),
}
_ONLY_IDS = {"return_attention_mask": False, "return_token_type_ids": False}


def measure(run):
    first = corpus.paths(corpus.text(run))[0]
    inputs = run.made("inputs/half", lambda folder: shutil.copy(first, folder))
    size = f"{system.size(inputs) / 1e6:.0f} MB"
    for label, (name, target) in _TOKENIZERS.items():
        results = _tokenizing(run, inputs, label, name)
        title = f"Tokenize {size} with {label}, CPU time"
        yield from report.against(title, "s", results, "cpu_seconds", {"transformers": target})
        results = _race(run, inputs, label, name)
        title = f"Prepare {size} of JSONL with {label}"
        yield from report.against(title, "s", results, "process_seconds", {"datasets": 1.2})


def _tokenizing(run, inputs, label, name):
    tokenizer = corpus.tokenizer(run, name)

    def timed(tool):
        return run.call(tool, tokenize, tool, inputs, tokenizer)

    return report.agreed(run.compare(f"tokenize-{label}", ["h5store", "transformers"], timed))


def tokenize(tool, inputs, tokenizer):
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # threads only add to the CPU time
    encode = {"h5store": _by_h5store, "transformers": _by_transformers}[tool](_loaded(tokenizer))
    seconds, arrays = 0, []
    with open(corpus.paths(inputs)[0], "rb") as file:
        while lines := file.readlines(1 << 20):
            texts = [json.loads(line)["text"] for line in lines]
            start = time.process_time()
            sequences = encode(texts)
            seconds += time.process_time() - start
            arrays.append(np.concatenate([np.asarray(ids, np.uint32) for ids in sequences]))
    return {"cpu_seconds": seconds} | prepare.digest(arrays)


def _by_h5store(loaded):
    from h5store.preprocess.tokenize.encoding import Encoder, Text
    from h5store.preprocess.tokenize.tokenizer import describe

    encoder = Encoder(describe(loaded, ""), fast=True, as_text=False)
    return lambda texts: [encoder.encode(list(map(Text, texts))).tokens.ids]


def _by_transformers(loaded):
    return lambda texts: loaded(texts, add_special_tokens=False, **_ONLY_IDS)["input_ids"]


def _race(run, inputs, label, name):
    tokenizer = corpus.tokenizer(run, name)

    def timed(tool):
        out = run.scratch("out")
        if tool == "h5store":
            # The text spells some of XLM-R's special tokens, of which the peer makes tokens.
            usage = stores.prepare(run, inputs, out, "--no-special-as-text", tokenizer=name)
            return usage | prepare.digest(prepare.h5store_ids(out))
        system.warm(inputs)
        usage = run.call(tool, datasets, inputs, tokenizer, out)
        return usage | prepare.digest(prepare.datasets_ids(out))

    return report.agreed(run.compare(f"encoders-{label}", ["h5store", "datasets"], timed))


@functools.cache
def _loaded(folder):
    """Workers get it from here: a pickle rounds a Unigram model's scores, and changes some ids."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def datasets(inputs, tokenizer, out):
    from datasets import Features, List, Value, load_dataset

    dtype = "uint16" if len(_loaded(tokenizer)) <= 1 << 16 else "uint32"

    def rows(batch):
        documents = _loaded(tokenizer)(batch["text"], **_ONLY_IDS)["input_ids"]
        ids = np.fromiter(itertools.chain.from_iterable(documents), dtype)
        return {"input_ids": np.split(ids, range(SEQ_LEN, len(ids), SEQ_LEN))}

    load_dataset("json", data_files=corpus.paths(inputs), split="train", cache_dir=out).map(
        rows,
        batched=True,
        num_proc=2,
        remove_columns="text",
        features=Features(input_ids=List(Value(dtype))),
        cache_file_name=f"{out}/mapped.arrow",
    )
