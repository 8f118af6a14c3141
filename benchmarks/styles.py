"""Every batch style against plain rows and without the kernel, and a compressed store."""

import os

from benchmarks import corpus, formats, load, reading, report, stores, system

# What `HDF5Dataset` gets, beside the row store.
_STYLES = {
    "isolated": {"isolate_documents": True},
    "shifted": {"style": "shifted"},
    "varlen": {"varlen": True},
    "seq_len=": {"seq_len": corpus.SEQ_LEN - 48},  # so that a row takes parts of two stored ones
}
_NO_KERNEL = ", without the kernel"


def measure(run):
    rows, packed = stores.main(run), {"seq_len": corpus.SEQ_LEN}
    cases = {"rows": (rows, {})} | {name: (rows, options) for name, options in _STYLES.items()}
    cases["documents by concat"] = _documents(run, "documents"), packed
    cases["compressed"] = _documents(run, "compressed", "--compress"), packed

    def speed(name):
        if name == "megatron":
            return load.warm_speed(run, name, formats.folder(run, name))
        folder, options = cases[name.removeprefix("h5store ").removesuffix(_NO_KERNEL)]
        system.warm(folder)
        compiled, seconds = not name.endswith(_NO_KERNEL), 0.3 if run.quick else 2
        return run.call(name, style_speed, folder, options, compiled, seconds)

    names = [f"h5store {name}{ending}" for name in cases for ending in ("", _NO_KERNEL)]
    speeds = run.compare("styles", [*names, "megatron"], speed)
    plain = speeds["h5store rows"]["speed"]
    for name in [*_STYLES, "documents by concat"]:
        ours = speeds[f"h5store {name}"]["speed"]
        yield report.row(f"Load, {name}", load.UNIT, ours, "plain rows", plain, least=0.8)
    pair = {"h5store": speeds["h5store compressed"], "megatron": speeds["megatron"]}
    yield from report.against("Load, compressed", load.UNIT, pair, "speed", {"megatron": 0.3})
    for name in cases:
        ours, compiled = (speeds[f"h5store {name}{end}"]["speed"] for end in (_NO_KERNEL, ""))
        title = f"Load, {name}{_NO_KERNEL}"
        yield report.row(title, load.UNIT, ours, "with it", compiled, least=0.25)
    yield from _extras(run)


def _extras(run):
    """Batches of documents that have a column, or their padding on the left."""
    folder = run.made("stores/scored", lambda out: _scored(run, out)) / "short"
    cases = {
        "plain": ({}, {}),
        "a column": ({"columns": ["score"]}, {}),
        "left padding": ({}, {"padding_side": "left"}),
    }

    def speed(name):
        dataset, loader = cases[name.removeprefix("h5store ")]
        return run.call(name, style_speed, folder, dataset, True, 0.3 if run.quick else 2, loader)

    speeds = run.compare("extras", [f"h5store {name}" for name in cases], speed)
    plain, *others = (speeds[f"h5store {name}"]["speed"] for name in cases)
    for name, ours in zip(list(cases)[1:], others, strict=True):
        yield report.row(f"Load documents, {name}", load.UNIT, ours, "plain", plain, least=0.5)


def _scored(run, out):
    from h5store.preprocess import prepare

    def scored(record):
        return record | {"score": len(record["text"]) % 5}

    settings = {"tokenizer": corpus.tokenizer(run, corpus.GPT2), "keep_columns": ["score"]}
    prepare(corpus.paths(corpus.manuals(run)), out / "all", record_fn=scored, **settings)
    prepare(out / "all", out / "short", where="tokens <= 2048")


def _documents(run, name, *flags):
    def make(out):
        stores.prepare(run, corpus.large(run), out, *flags, seq_len=None)

    return run.made(f"stores/{name}", make)


def style_speed(folder, options, compiled, seconds, padding=None):
    """The last batch is checked against its samples, which take the numpy path one by one."""
    os.environ["H5STORE_NO_KERNEL"] = "" if compiled else "1"
    import torch

    from h5store.batching.request import Padding
    from h5store.loaders import HDF5Dataset, RestartableDataLoader

    dataset = HDF5Dataset(folder, **options)
    loader = RestartableDataLoader(
        dataset, corpus.BATCH, shuffle=True, drop_last=True, **padding or {}
    )
    speed, _ = reading.tokens_a_second(loader, seconds)
    samples = [dataset[one["index"]] for one in loader.trace(loader.step)]
    expected = dataset.spec.collate(samples, Padding(side=loader.padding_side))
    batch = next(iter(loader))
    if not all(
        torch.equal(torch.as_tensor(batch[k]), torch.as_tensor(v)) for k, v in expected.items()
    ):
        raise ValueError("a batch is not that of its samples")
    return {"speed": speed}
