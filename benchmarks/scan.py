"""A corpus that changes: reuse, copies, decontamination and kept plans, all in CPU time."""

import json
import multiprocessing
import random
import resource
import time
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks import corpus, documents_scale, report, stores, system
from benchmarks.measuring import Failure

_FILES, _ITEMS, _PLANTED, _RANKS = 20, 10_000, 100, 8
_SHARD_DOCUMENTS = 100_000


def measure(run):
    for part in (_reuse, _unique, _decontaminate, _plans):
        yield from part(run)


def _prepare(run, inputs, out, *flags):
    """Prepare documents in one process, so that all of its time is counted."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    usage = stores.prepare(run, inputs, out, "--workers", 1, *flags, seq_len=None)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    shards = " ".join(sorted(path.name for path in out.glob("*.h5")))  # a name has its hash
    return usage | {"cpu": sum(after[:2]) - sum(before[:2]), "shards": shards}


def _version(run, number):
    """The large text three times, in 20 files that are cut into tasks. Version 2 edits one.

    With less, the seconds that loading the tokenizer takes would be much of a run that reuses.
    """

    def make(folder):
        for part, path in enumerate(corpus.paths(corpus.large(run))):
            lines = Path(path).read_bytes().splitlines(keepends=True)
            each = _FILES // corpus.COPIES
            for share in range(each):
                edited = (number, part, share) == (2, 3, 0)
                own = (3 * lines[share::each])[100 * edited :]
                (folder / f"{part}-{share}.jsonl").write_bytes(b"".join(own))

    return run.made(f"inputs/version-{number}", make)


def _store(run, name, inputs):
    folder = run.made(f"stores/scan-{name}", lambda out: _prepare(run, inputs, out))
    system.warm(folder)
    return folder


def _reuse(run):
    old, inputs = _store(run, "version-1", _version(run, 1)), _version(run, 2)
    flags = {"h5store": ["--reuse", old], "h5store anew": []}
    runs = run.compare(
        "reuse", flags, lambda n: _prepare(run, inputs, run.scratch("out"), *flags[n])
    )
    reused, anew = runs.values()
    if reused["shards"] != anew["shards"]:
        raise Failure("--reuse wrote other shards")
    title = f"Prepare {system.size(inputs) / 1e6:.0f} MB with 5% of the files changed, --reuse"
    ratio = anew["cpu"] / reused["cpu"]
    yield report.row(title, "s", reused["cpu"], "anew", anew["cpu"], ratio=ratio, least=4)


def _unique(run):
    inputs = {"text": corpus.text(run), "large": corpus.large(run)}
    made = {name: _store(run, name, folder) for name, folder in inputs.items()}

    def once(name):
        if name.startswith("datasets"):
            given = inputs["text"], run.scratch("out"), name != "datasets"
            return run.call(name, datasets_unique, *given)
        return run.call(name, unique, made["large" if name.endswith("large") else "text"])

    runs = run.compare(
        "unique", ["h5store", "datasets", "datasets, batched", "h5store large"], once
    )
    large = runs.pop("h5store large")
    title = f"unique over {system.size(inputs['text']) / 1e6:.0f} MB of text"
    yield from report.against(title, "s", report.agreed(runs), "cpu", {"datasets": 10})
    yield from _growth("unique", large, runs["h5store"])


def _growth(title, large, small):
    for unit, key in [("s", "cpu"), ("MB", "mb")]:
        named = f"{title}, ten times the documents"
        yield report.row(named, unit, large[key], "a tenth", small[key], most=10)


def _timed(work):
    with system.Peak(system.private_mb, 0.01) as memory:
        start = time.process_time()
        result = work()
        cpu = time.process_time() - start
    return result, {"cpu": cpu, "mb": memory.value - memory.first}


def unique(folder):
    from h5store.numpy import Dataset

    documents, usage = _timed(lambda: Dataset(folder).unique())
    return usage | {"output": f"{len(documents)} documents"}


def datasets_unique(inputs, out, batched):
    """One text at a time, as the library's default is, or in batches. Loading is not counted."""
    import xxhash
    from datasets import disable_progress_bars, load_dataset

    def hashed(text):
        if batched:
            return {"hash": [xxhash.xxh3_128_hexdigest(one.encode()) for one in text]}
        return {"hash": xxhash.xxh3_128_hexdigest(text.encode())}

    def is_new(one):
        return one not in known and not known.add(one)

    def work():
        keep = (lambda hashes: list(map(is_new, hashes))) if batched else is_new
        with_hashes = texts.map(hashed, input_columns="text", batched=batched)
        return with_hashes.filter(keep, input_columns="hash", batched=batched)

    disable_progress_bars()
    texts = load_dataset("json", data_files=corpus.paths(inputs), split="train", cache_dir=out)
    known = set()
    documents, usage = _timed(work)
    return usage | {"output": f"{len(documents)} documents"}


def _decontaminate(run):
    def make(folder):
        """Items of 60 words. A few are passages of the text, and the others its phrases in turn."""
        with open(corpus.paths(corpus.text(run))[0]) as file:
            texts = [json.loads(line)["text"].split(" ") for line in islice(file, 50_000)]
        texts, rng = [words for words in texts if len(words) > 60], random.Random(0)
        items = [" ".join(rng.choice(texts)[:60]) for _ in range(_PLANTED)]
        while len(items) < _ITEMS:
            words = [[word for word in rng.choice(texts)[:400] if word] for _ in range(15)]
            starts = [rng.randrange(len(some)) for some in words]
            items.append(
                " ".join(" ".join(w[at : at + 4]) for w, at in zip(words, starts, strict=True))
            )
        (folder / "0.jsonl").write_text("".join(json.dumps({"q": one}) + "\n" for one in items))

    items = run.made("inputs/items", make)
    made = {"h5store": _store(run, "large", corpus.large(run))}
    made["h5store tenth"] = _store(run, "text", corpus.text(run))
    runs = run.compare("decontaminate", made, lambda n: run.call(n, decontaminate, made[n], items))
    tokens, cpu = runs["h5store"]["tokens"] / 1e6, runs["h5store"]["cpu"]
    title = f"decontaminate {tokens:.0f} M tokens against {_ITEMS:,} items, a core"
    yield report.row(title, "M tokens/s", tokens / cpu, least=20)
    yield from _growth("decontaminate", *runs.values())


def decontaminate(folder, items):
    """Reading and tokenizing the items counts too."""
    from h5store.numpy import Dataset

    clean, usage = _timed(lambda: Dataset(folder).decontaminate(items))
    if len({entry["item"] for entry in clean.contaminated}) < _PLANTED // 2:
        raise ValueError("the passages were not found")
    return usage | {"tokens": clean.store.info()["tokens"]}


def _plans(run):
    def one_shard(out):
        rng = np.random.default_rng(0)
        lengths = rng.geometric(1 / 270, _SHARD_DOCUMENTS)
        with documents_scale.new_store(out) as writer:
            writer.write(documents_scale.counting(lengths, {"score": rng.random(len(lengths)) * 5}))

    def listed(count):
        name = f"stores/scored-{count}"
        return run.made(name, lambda out: stores.listed(run, out, samples=count, source=shard))

    shard, count = run.made("stores/scored-shard", one_shard), 10**7 if run.quick else 10**8
    cases = {
        "h5store": (count, 1),
        "h5store ranks": (count, _RANKS),
        "h5store tenth": (count // 10, 1),
    }
    runs = run.compare(
        "plans", cases, lambda n: run.call(n, starts, listed(cases[n][0]), cases[n][1])
    )
    one, ranks, tenth = runs.values()
    title = f"Filtered best-fit plan of {report.power(count)} documents"
    second = f"{title}, second start", "s", one["second"], "the first", one["cpu"]
    yield report.row(*second, ratio=one["cpu"] / one["second"], least=20)
    for key, when in [("mb", "at the peak"), ("held_mb", "during a run")]:
        named = f"{title}, {_RANKS} ranks {when}"
        yield report.row(named, "MB", ranks[key], "one rank", one[key], under=1.5)
    yield from _growth(title, one, tenth)


def starts(folder, count):
    """Start some ranks at once, twice. Memory is the sum of their shares, mapped files included."""
    from h5store.numpy import Dataset

    def rank():
        start = time.process_time()
        rows = Dataset(folder).where("score >= 1").pack(corpus.SEQ_LEN, "best-fit")
        last = rows[len(rows) - 1]["input_ids"]
        results.put((time.process_time() - start, rows.fingerprint, last.tobytes()))
        time.sleep(3600)

    def share_mb(pid):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6

    def start():
        ranks = [context.Process(target=rank, daemon=True) for _ in range(count)]
        for process in ranks:
            process.start()
        with system.Peak(lambda: sum(share_mb(process.pid) for process in ranks), 0.05) as memory:
            given = [results.get(timeout=900) for _ in ranks]
        held = sum(share_mb(process.pid) for process in ranks)
        for process in ranks:
            process.kill()
        return given, memory.value, held

    context = multiprocessing.get_context("fork")
    results = context.Queue()
    first, peak, _ = start()
    second, _, held = start()
    if len({given[1:] for given in first + second}) > 1:
        raise ValueError("the ranks disagree")
    return {"cpu": max(first)[0], "second": max(second)[0], "mb": peak, "held_mb": held}
