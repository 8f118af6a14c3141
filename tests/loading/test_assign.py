"""Who takes which sample of a global batch: ranks, micro-batches and machines."""

import itertools
import warnings

import numpy as np
import pytest
from buckets import WebServer
from hypothesis import given, settings
from hypothesis import strategies as st
from made import documents_of, numbers, store_of

from h5store import UsageError
from h5store.loading.assign import balanced, fewest_batches, nearest
from h5store.numpy import Dataset, Loader, Mixture

LONGEST = 60


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("assign"), np.random.default_rng(0)

    def texts(count, most=LONGEST):
        return ["x" * int(most ** rng.random() - 1) + "y" for _ in range(count)]

    sides = list(zip(texts(41, 25), texts(41, 25), strict=True))
    records = {
        "text": texts(83, LONGEST - 2),
        "more": texts(37, LONGEST - 2),
        "pairs": [{"prompt": "p", "chosen": a + "!", "rejected": b + "?"} for a, b in sides],
        "seq2seq": [{"source": a, "target": b} for a, b in sides],
    }
    tasks = {"pairs": {"task": "preference"}, "seq2seq": {"task": "seq2seq"}}
    made = {
        name: store_of(folder / name, some, seq_len=None, **tasks.get(name, {}))
        for name, some in records.items()
    }
    return made | {"rows": store_of(folder / "rows", records["text"], seq_len=20)}


def dataset_of(stores, kind):
    """Return a dataset, and the loader's arguments on padding."""

    def opened(name, **options):
        return Dataset(stores[name], with_index=True, **options)

    with warnings.catch_warnings(action="ignore"):
        return {
            "documents": lambda: (opened("text"), {}),
            "multiple": lambda: (opened("text"), {"pad_to_multiple_of": 8, "padding_side": "left"}),
            "varlen": lambda: (opened("text", varlen=True), {}),
            "packed": lambda: (opened("text").pack(32, "best-fit"), {}),
            "packed varlen": lambda: (opened("text", varlen=True).pack(40, "best-fit"), {}),
            "trimmed": lambda: (opened("text").pack(64, "none"), {"trim_padding": True}),
            "rows": lambda: (opened("rows", style="shifted"), {}),
            "mixture": lambda: (Mixture({"a": opened("text"), "b": opened("more")}), {}),
            "pairs": lambda: (opened("pairs"), {}),
            "seq2seq": lambda: (opened("seq2seq"), {}),
        }[kind]()


KINDS = ["documents", "multiple", "varlen", "packed", "packed varlen", "trimmed", "rows"]
KINDS += ["mixture", "pairs", "seq2seq"]


def samples_in(batch):
    sources = batch.get("source_index", 0 * batch["index"])
    return [pair for pair in zip(sources.tolist(), batch["index"].tolist()) if pair[1] >= 0]  # noqa: B905


def computed(batch, kind):
    """The tokens that a model works on."""
    names = [name for name in batch if name.endswith("input_ids")]
    return sum(batch[name].size for name in names + ["labels"] * (kind == "seq2seq"))


def targets_in(batch, kind):
    if kind == "pairs":
        return len(batch["index"])
    if kind == "rows":
        return int(batch["loss_mask"].sum())
    return int((batch["labels"][:, kind != "seq2seq" :] != -100).sum())


@settings(max_examples=150)
@given(
    kind=st.sampled_from(KINDS),
    size=st.integers(1, 40),
    ranks=st.integers(1, 5),
    limit=st.one_of(
        st.fixed_dictionaries({"micro_batch_tokens": st.integers(64, 400)}),
        st.fixed_dictionaries({"micro_batch_size": st.integers(1, 9)}),
    ),
    order=st.sampled_from([{}, {"shuffle": True}, {"shuffle": True, "drop_last": True}]),
)
def test_each_sample_comes_once_in_as_many_micro_batches_within_the_limit(
    stores, kind, size, ranks, limit, order
):
    dataset, padding = dataset_of(stores, kind)
    order = order | padding | {"global_batch_size": min(size, len(dataset))}
    whole = Loader(dataset, **order)
    loaders = [Loader(dataset, rank=rank, world_size=ranks, **order) for rank in range(ranks)]
    for batch, *updates in zip(whole, *(one.updates(**limit) for one in loaders), strict=True):
        parts = [part for update in updates for part in update]
        assert sorted(itertools.chain(*map(samples_in, parts))) == sorted(samples_in(batch))
        [count] = set(map(len, updates))
        assert sum(update.local_targets for update in updates) == targets_in(batch, kind)
        assert all(one.state_dict() == whole.state_dict() for one in loaders)
        if "micro_batch_size" in limit:
            most = limit["micro_batch_size"]
            assert max(len(part["index"]) for part in parts) <= most
            assert count == -(-len(batch["index"]) // (ranks * most))
        else:
            assert max(computed(part, kind) for part in parts) <= limit["micro_batch_tokens"]
        fillers = sum(not samples_in(part) for part in parts)
        assert fillers == sum(count - min(count, real_samples(update)) for update in updates)


def real_samples(update):
    return sum(len(samples_in(part)) for part in update)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=7), st.integers(20, 60))
def test_no_grouping_of_padded_samples_has_fewer_batches(lengths, most):
    def least(left):
        if not left:
            return 0
        first, *rest = left
        options = (
            1 + least([one for one in rest if one not in mates])
            for count in range(len(rest) + 1)
            for mates in itertools.combinations(rest, count)
            if (count + 1) * max(lengths[one] for one in (first, *mates)) <= most
        )
        return min(options)

    order, sizes = fewest_batches(np.outer(lengths, [1, 0]), most, varlen=False)
    assert sorted(order) == list(range(sizes.sum())) == list(range(len(lengths)))
    assert len(sizes) == least(list(range(len(lengths))))


def test_the_greatest_cost_goes_to_the_emptiest_bin_with_room():
    assert balanced(np.array([5, 1, 3, 2]), [2, 2]).tolist() == [0, 0, 1, 1]
    assert balanced(np.array([9, 1, 3, 2]), [4, 4]).tolist() == [0, 1, 1, 1]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30))
def test_only_the_samples_beyond_a_machines_room_move(owners):
    owners = np.array(owners)
    room = np.array(list(map(len, np.array_split(owners, 4))))
    machines, counts = nearest(owners, room), np.bincount(owners, minlength=4)
    assert np.bincount(machines, minlength=4).tolist() == room.tolist()
    assert (machines != owners).sum() == np.maximum(counts - room, 0).sum()


def by_rank(dataset, ranks, **options):
    loaders = [Loader(dataset, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    return loaders, list(zip(*loaders, strict=True))


@pytest.mark.parametrize("kind", ["documents", "trimmed", "mixture", "pairs"])
def test_balance_keeps_each_global_batch_and_the_sizes_and_evens_the_work(stores, kind):
    dataset, _ = dataset_of(stores, kind)
    (plain_loaders, plain), (loaders, even) = (
        by_rank(dataset, 3, batch_size=6, shuffle=True, balance=balance) for balance in (0, 1)
    )
    assert loaders[1].state_dict() == plain_loaders[0].state_dict()
    for slices, shares in zip(plain, even, strict=True):
        assert [len(one["index"]) for one in slices] == [len(one["index"]) for one in shares]
        assert {*itertools.chain(*map(samples_in, slices))} == {
            *itertools.chain(*map(samples_in, shares))
        }

    def slowest(steps):
        def work(batch):
            return sum(int(v.sum()) for k, v in batch.items() if k.endswith("attention_mask"))

        return sum(max(map(work, step)) for step in steps)

    assert slowest(even) < 0.95 * slowest(plain)
    traced = loaders[0].trace(1)
    for rank, batch in enumerate(even[1]):
        assert sorted(one["row"] for one in traced if one["rank"] == rank) == sorted(batch["index"])


def test_a_packed_row_costs_the_sum_of_its_isolated_documents(stores):
    rows, _ = dataset_of(stores, "packed varlen")
    extents = rows.pipeline.extents(np.arange(len(rows)))
    for (tokens, squares), row in zip(extents[:, :, 0], rows, strict=False):
        pieces = np.diff(np.flatnonzero(row["position_ids"] == 0), append=len(row["input_ids"]))
        assert (tokens, squares) == (pieces.sum(), (pieces**2).sum())


def test_balanced_ranks_all_meet_every_source_of_equal_rows(stores):
    sources = {name: Dataset(stores["rows"], with_index=True) for name in "ab"}
    mixture = Mixture(sources, allow_repeats=True)
    _, steps = by_rank(mixture, 2, batch_size=1, balance=True, num_samples=400)
    assert 70 < sum(int(step[0]["source_index"][0]) for step in steps) < 130


def test_trace_names_the_rank_that_an_update_gave_each_sample(stores):
    dataset, _ = dataset_of(stores, "varlen")
    loader = Loader(dataset, global_batch_size=10, rank=2, world_size=3)
    update = next(loader.updates(micro_batch_tokens=64))
    own = [one["row"] for one in loader.trace(0) if one["rank"] == 2]
    assert sorted(own) == sorted(index for part in update for index in part["index"])


def test_a_skip_or_a_seek_counts_updates_and_holds_within_a_pass(stores):
    dataset, _ = dataset_of(stores, "documents")
    loader, steps = Loader(dataset, global_batch_size=10, num_workers=2), []
    loader.skip(1)
    for update in loader.updates(micro_batch_size=3):
        steps.append(min(int(part["index"].min()) for part in update) // 10)
        if loader.step == 4:
            loader.seek(7)
    assert steps == [0, 2, 3, 7, 8]
    assert loader.epoch == 1


def test_without_a_process_group_only_one_rank_has_the_sum(stores):
    dataset, _ = dataset_of(stores, "documents")
    alone = next(Loader(dataset, 4).updates(micro_batch_size=3))
    assert alone.targets == alone.targets_per_rank == alone.local_targets > 0
    update = next(Loader(dataset, 4, rank=0, world_size=2).updates(micro_batch_size=3))
    for name in ("targets", "targets_per_rank"):
        with pytest.raises(UsageError, match="local_targets"):
            getattr(update, name)


def test_an_update_without_targets_is_not_divided_by_zero(stores):
    dataset = Dataset(stores["text"]).without("tokens > 0")
    update = next(Loader(dataset, 4).updates(micro_batch_size=3))
    assert (update.targets, update.targets_per_rank) == (0, 1)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"micro_batch_tokens": 100, "micro_batch_size": 2}, "not both"),
        ({}, "Give micro_batch_tokens or micro_batch_size"),
        ({"micro_batch_size": 0}, "at least 1"),
        ({"micro_batch_tokens": 1.5}, "whole number"),
        ({"micro_batch_tokens": 1}, r"Sample \d+ of .*text.jsonl, line \d+\) takes \d+ tokens"),
        ({"micro_batch_tokens": 50}, r"takes 5\d tokens .* micro_batch_tokens is 50.*where\(\)"),
        ({"micro_batch_size": 1, "group": object()}, "process group"),
    ],
)
def test_a_bad_limit_is_refused_at_once_and_the_cursor_stays(stores, limit, message):
    loader = Loader(Dataset(stores["text"]), 4)
    before = loader.state_dict()
    with pytest.raises(UsageError, match=message):
        loader.updates(**limit)
    assert loader.state_dict() == before


def test_the_limit_holds_against_a_views_own_samples(stores):
    short = Dataset(stores["text"]).where("tokens <= 20")
    assert len(list(Loader(short, 4).updates(micro_batch_tokens=20))) == -(-len(short) // 4)


def test_samples_without_lengths_take_only_a_size(tmp_path):
    for dataset in Dataset(numbers(tmp_path / "s", 9)), [{"value": n} for n in range(9)]:
        loader = Loader(dataset, 5)
        with pytest.raises(UsageError, match="Give micro_batch_size"):
            loader.updates(micro_batch_tokens=100)
        with pytest.raises(UsageError, match="balance needs lengths"):
            Loader(dataset, 5, balance=True)
        update = next(loader.updates(micro_batch_size=2))
        assert [part["value"].tolist() for part in update] == [[0, 1], [2, 3], [4]]
        assert update.targets == 5


def test_another_librarys_labels_are_counted_as_its_model_would():
    ids = np.array([5, 6, 7, 8])
    causal, masked, classes = (
        [{"input_ids": ids, "labels": labels}] * 3
        for labels in (ids, np.array([9, -100, 3, -100]), np.array(1))
    )
    counts = [next(Loader(one, 3).updates(micro_batch_size=2)) for one in (causal, masked, classes)]
    assert [update.targets for update in counts] == [9, 6, 3]


def test_verdicts_count_as_samples_inside_another_librarys_dataset():
    ids = np.array([5, 6, 7, 8])
    replies = [{"input_ids": ids, "labels": ids, "completion_mask": ids > 0, "label": np.True_}] * 3
    assert next(Loader(replies, 3).updates(micro_batch_size=2)).targets == 3


@pytest.mark.parametrize("limit", ["micro_batch_size", "micro_batch_tokens"])
def test_a_limit_may_be_as_large_as_one_likes(stores, limit):
    loader = Loader(Dataset(stores["text"], varlen=True), 20)
    assert {len(update) for update in loader.updates(**{limit: 10**30})} == {1}


def test_filler_that_would_count_in_a_loss_is_refused():
    scores = [{"x": np.ones(2), "labels": np.array(0.5)}]
    loader = Loader(scores, global_batch_size=2, rank=1, world_size=2)
    with pytest.raises(UsageError, match="drop_last"):
        next(loader.updates(micro_batch_size=1))
    assert loader.step == 0


def test_plain_batches_still_need_a_global_batch_that_divides(stores):
    loader = Loader(Dataset(stores["text"]), global_batch_size=10, rank=0, world_size=3)
    with pytest.raises(UsageError, match=r"3 ranks do not divide.*updates\(\)"):
        next(iter(loader))


SHARDS, MACHINES = 48, 4


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("machines"), np.random.default_rng(0)
    for name in "ab":
        ids = [rng.integers(0, 256, rng.integers(50, 150)) for _ in range(SHARDS * 20)]
        documents_of(folder / name, ids, shard_tokens=2000)
    with WebServer(folder).running() as server:
        yield server


def machine_data(kind, root, cache=None):
    def opened(name):
        return Dataset(f"{root}/{name}", with_index=True, cache_dir=cache)

    if kind == "mixture":
        return Mixture({name: opened(name) for name in "ab"})
    return opened("a").pack(256, kind) if kind != "documents" else opened("a")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("documents", {}),
        ("documents", {"balance": True, "num_workers": 2}),
        ("documents", {"micro_batch_tokens": 600}),
        ("concat", {}),
        ("best-fit", {"micro_batch_size": 3}),
        ("mixture", {"balance": True}),
    ],
)
def test_machines_keep_the_global_batches_and_share_the_downloads(served, tmp_path, kind, options):
    limit = {name: value for name, value in options.items() if name.startswith("micro")}
    order = {"global_batch_size": 64, "shuffle": True, "shuffle_window": 8, "drop_last": True}
    whole = Loader(machine_data(kind, served.folder), **order)
    expected = [sorted(samples_in(batch)) for batch in whole]
    given, caches = [[] for _ in expected], [tmp_path / str(n) for n in range(MACHINES)]
    for rank in range(2 * MACHINES):
        own = {name: value for name, value in options.items() if name not in limit}
        dataset = machine_data(kind, served.url, caches[rank // 2])
        loader = Loader(dataset, rank=rank, world_size=8, machines=MACHINES, **order, **own)
        steps = loader.updates(**limit) if limit else ([batch] for batch in loader)
        for samples, step in zip(given, steps, strict=True):
            samples += itertools.chain(*map(samples_in, step))
        assert loader.state_dict() == whole.state_dict()
    assert list(map(sorted, given)) == expected
    copies = [path.name for cache in caches for path in cache.glob("*.h5")]
    assert len(copies) == len(set(copies)) >= SHARDS - 8


def test_taking_documents_out_downloads_no_shard(served, tmp_path):
    dataset = machine_data("documents", served.url, tmp_path)
    Loader(dataset.without([("made.jsonl", line) for line in (1, 100, 200)]))
    assert not list(tmp_path.glob("*.h5"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"machines": 3, "shuffle_window": 6}, "8 ranks cannot lie evenly"),
        ({"machines": 4, "shuffle_window": 3}, "multiple of 4"),
        ({"machines": 2}, "shuffle_window"),
        ({"machines": 0}, "at least 1"),
    ],
)
def test_machines_that_cannot_share_the_ranks_or_a_window_are_refused(stores, options, message):
    with pytest.raises(UsageError, match=message):
        Loader(Dataset(stores["text"]), 2, True, rank=0, world_size=8, **options)
