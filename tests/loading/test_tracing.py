"""A trace is compared with what the ranks were really handed, and with the input files."""

import json
from itertools import islice
from pathlib import Path

import pytest
from made import command, numbers, store_of

import h5store
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracing")
    return {
        name: store_of(folder / name, [f"{name}{n}" + "." * (n % 5) for n in range(count)], **more)
        for name, count, more in [("a", 90, {}), ("b", 50, {}), ("c", 23, {"packing": "none"})]
    }


DATA = {
    "plain": lambda a, b, c: HDF5Dataset(a),
    "list": lambda a, b, c: HDF5Dataset([b, a]),
    "split": lambda a, b, c: HDF5Dataset(a).split({"x": 0.7, "y": 0.3}, seed=2, by="sample")["x"],
    "views of views": lambda a, b, c: HDF5Dataset([a, b]).subset("0.2-0.9").subsample(25)[::-1],
    "sum": lambda a, b, c: HDF5Dataset(c).select([5, 1, 5, 20]) + HDF5Dataset(b)[3:],
    "seq_len": lambda a, b, c: HDF5Dataset([a, b], seq_len=7),
    "mixture": lambda a, b, c: Mixture(
        {"one": HDF5Dataset(a)[4:], "two": HDF5Dataset(c), "three": HDF5Dataset(b).subsample(9)},
        {"one": 3, "two": 1, "three": 0},
        schedule={21: {"one": 1, "two": 0, "three": 2}},
    ),
    "mixture and seq_len": lambda a, b, c: Mixture(
        {"one": HDF5Dataset(a, seq_len=24), "two": HDF5Dataset(b, seq_len=24)}
    ),
}


def texts(batch):
    rows = (ids[mask > 0].tolist() for ids, mask in zip(*list(batch.values())[:2], strict=True))
    return ["".join("<eos>" if id == 256 else chr(id) for id in row) for row in rows]


def endless(loader):
    while True:
        yield from loader


def run(data, steps, ranks, state=None, **options):
    """Return the (rank, text) of each sample of each step, and one rank's loader."""
    handed = [[] for _ in range(steps)]
    for rank in range(ranks):
        loader = RestartableDataLoader(data, rank=rank, world_size=ranks, **options)
        if state:
            loader.load_state_dict(state)
        for samples, batch in zip(handed, endless(loader), strict=False):
            samples += [(rank, text) for text in texts(batch)]
    return handed, loader


def ranked(samples):
    return [(sample["rank"], sample["text"]) for sample in samples]


@pytest.mark.parametrize(
    ("kind", "order"),
    [(kind, {"shuffle": True, "seed": 3}) for kind in DATA]
    + [("list", {}), ("mixture", {})]
    + [(kind, {"shuffle": True, "shuffle_window": 1}) for kind in ("list", "seq_len", "mixture")],
)
def test_every_step_is_traced_across_a_change_of_batch_size(stores, kind, order):
    data, order = DATA[kind](**stores), order | {"drop_last": True}
    before, loader = run(data, 5, 2, batch_size=3, **order)
    after, loader = run(data, 9, 3, loader.state_dict(), batch_size=3, **order)
    state = json.loads(json.dumps(loader.state_dict()))
    for step, handed in enumerate(before + after):
        ranks = 2 if step < 5 else 3
        samples = loader.trace(step, world_size=ranks)
        assert ranked(samples) == handed
        assert (
            h5store.trace(state, [s.path for s in stores.values()], step, world_size=ranks)
            == samples
        )
        for sample in samples:
            pieces = sample["text"].removesuffix("<eos>").split("<eos>")
            for piece, (file, line) in zip(pieces, sample["origins"], strict=True):
                assert piece in json.loads(Path(file).read_text().splitlines()[line - 1])["text"]


def test_a_short_last_batch_is_traced_as_the_ranks_share_it(stores):
    handed, loader = run(HDF5Dataset(stores["c"]), 3, 3, batch_size=3)
    assert ranked(loader.trace(2)) == handed[2]
    assert [rank for rank, _ in handed[2]] == [0, 0, 1, 1, 2]


def test_the_opened_store_of_a_dataset_serves_as_its_stores(stores):
    loader = RestartableDataLoader(DATA["seq_len"](**stores), 4, shuffle=True)
    state, store = loader.state_dict(), loader.dataset.store
    assert h5store.trace(state, store, 3, world_size=1) == loader.trace(3)


def test_accumulation_counts_batches_that_were_handed_out(stores):
    loader = RestartableDataLoader(HDF5Dataset(stores["c"]), 3)  # 8 steps an epoch
    loader.skip(2, 5)
    updates = [sorted({s["step"] for s in loader.trace(n, accumulation=3)}) for n in range(3)]
    assert updates == [[0, 1, 5], [6, 7], [8, 9, 10]]
    assert [loader.trace(step)[0]["skipped"] for step in (1, 2, 4, 5)] == [False, True, True, False]


def test_a_far_step_is_traced_without_replaying(tmp_path):
    store = numbers(tmp_path / "store", 1000)
    loader = RestartableDataLoader(HDF5Dataset(store), 8, shuffle=True)
    samples = h5store.trace(loader.state_dict(), store, 10**12)
    loader.seek(10**12)
    assert [sample["row"] for sample in samples] == loader.peek()["value"].tolist()
    assert {sample["text"] for sample in samples} == {None}


def test_of_another_librarys_dataset_the_index_is_known():
    loader = RestartableDataLoader(range(20), 4, shuffle=True)
    assert [sample["index"] for sample in loader.trace(1)] == list(loader)[1].tolist()


def test_a_planted_document_is_gone_after_a_skip_and_two_restarts(tmp_path):
    store = store_of(tmp_path / "s", ["fine"] * 30 + ["POISON"] + ["fine"] * 9, packing="none")

    def started(state=None):
        return run(HDF5Dataset(store), 0, 1, state, batch_size=2, shuffle=True, seed=1)[1]

    seen = [texts(batch) for batch in started()]
    step = next(number for number, batch in enumerate(seen) if "POISON<eos>" in batch)
    [found] = [sample for sample in started().trace(step) if "POISON" in sample["text"]]
    assert (found["row"], found["origins"]) == (30, [(str(tmp_path / "s.jsonl"), 31)])
    loader = started()
    loader.skip(step)
    early = [texts(batch) for batch in islice(loader, 1)]
    assert early + list(map(texts, started(loader.state_dict()))) == seen[:step] + seen[step + 1 :]


def test_the_command_traces_a_mixture_from_a_state_inside_a_file(stores, tmp_path):
    data, order = DATA["mixture and seq_len"](**stores), {"shuffle": True, "shuffle_window": 1}
    _, loader = run(data, 2, 1, batch_size=5, **order)
    handed, loader = run(data, 2, 2, loader.state_dict(), batch_size=2, **order)
    (file := tmp_path / "run.json").write_text(json.dumps({"data": {"it": loader.state_dict()}}))
    line = ["trace", file, stores["b"].path, stores["a"].path, "--world-size", 2]
    printed = json.loads(command(*line, "--step", 1, "--accumulation", 2, "--json").stdout)
    assert ranked(printed) == handed[0] + handed[1]
    shown = command(*line, "--step", 3).stdout
    for sample in printed[4:]:
        where = f"source {sample['source']}: {sample['store']}, row {sample['row']}\n"
        assert f"rank {sample['rank']}, position {sample['position']}, {where}" in shown
        assert f"  | {sample['text']}\n" in shown

    missing = command(*line[:3], "--step", 0)
    assert (missing.returncode, missing.stderr.count("\n")) == (1, 1)
    assert stores["a"].fingerprint in missing.stderr


def test_the_command_prints_control_characters_as_text(tmp_path):
    store = store_of(tmp_path / "store", ["\x1b[2J\r\n[red]\u202e"], seq_len=24)
    state = RestartableDataLoader(HDF5Dataset(store)).state_dict()
    (tmp_path / "h5store_loader.json").write_text(json.dumps(state))
    shown = command("trace", tmp_path, store.path, "--step", 0).stdout
    assert shown.endswith("  | \\x1b[2J\\r\\n[red]\\u202e<eos>\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), (b"\x80\x04K\x01.", "is not JSON"), (b'{"a": [1]}', "holds no")],
)
def test_a_file_without_a_state_is_refused(stores, tmp_path, content, message):
    if content:
        (tmp_path / "state").write_bytes(content)
    with pytest.raises(h5store.StateError, match=message):
        h5store.trace(tmp_path / "state", stores["a"], 0)


@pytest.mark.parametrize(
    "options", [{"step": -1}, {"accumulation": 0}, {"accumulation": 1.5}, {"world_size": 0}]
)
def test_bad_numbers_are_refused(stores, options):
    state = RestartableDataLoader(HDF5Dataset(stores["a"])).state_dict()
    with pytest.raises(h5store.UsageError):
        h5store.trace(state, stores["a"], **{"step": 0} | options)


def test_the_command_traces_a_model_zoo_corpus(zoo_samples, tmp_path):
    corpus = zoo_samples / "corpus"
    loader = RestartableDataLoader(HDF5Dataset(corpus, seq_len=8, with_index=True), 4, True)
    (file := tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    printed = command("trace", file, corpus, "--step", 0, "--seq-len", 8, "--json").stdout
    assert [sample["row"] for sample in json.loads(printed)] == loader.peek()["index"].tolist()
