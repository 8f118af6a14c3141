import pytest
import torch
from made import numbers, store_of
from torch.nn.functional import cross_entropy

import h5store
from h5store.loaders import HDF5Dataset, Mixture, evaluation_loader
from h5store.loaders.evaluation import OnceSampler


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    texts = [chr(97 + n) * (n + 1) for n in range(10)]
    return store_of(tmp_path_factory.mktemp("evaluation") / "s", texts, packing="none")


def by_rank(dataset, batch_size, world_size, **options):
    loaders = [
        evaluation_loader(dataset, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    found = [list(loader) for loader in loaders]
    assert {len(one) for one in loaders + found} == {len(loaders[0])}
    return found


def in_order(ranks, name):
    return [v for step in zip(*ranks, strict=True) for batch in step for v in batch[name].tolist()]


@pytest.mark.parametrize("size", [1, 7, 64, 1001])
@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_every_sample_comes_once_and_then_as_little_filler_as_evens_the_ranks(size, world_size):
    ranks = by_rank([{"index": n} for n in range(size)], 4, world_size)
    assert in_order(ranks, "index") == [*range(size), *[-1] * (-size % world_size)]
    assert len({tuple(len(batch["index"]) for batch in rank) for rank in ranks}) == 1


@pytest.mark.parametrize("size", [1, 7, 24, 35])
@pytest.mark.parametrize("world_size", [1, 3, 8])
def test_without_filler_only_the_samples_too_few_to_divide_go_to_every_rank(size, world_size):
    ranks = [
        OnceSampler(range(size), 4, None, rank, world_size, fills=False)
        for rank in range(world_size)
    ]
    steps = list(zip(*(sampler.batches() for sampler in ranks), strict=True))
    given = {True: [], False: []}
    for step in steps:
        (first, is_shared), lengths = step[0], {len(numbers) for numbers, _ in step}
        assert len(lengths) == 1
        given[is_shared] += [*first] if is_shared else [n for numbers, _ in step for n in numbers]
    assert given[False] + given[True] == list(range(size))
    assert len(given[True]) == size % world_size and len(ranks[0]) == len(steps)


@pytest.mark.parametrize(("style", "key"), [("hf", "labels"), ("shifted", "shift_labels")])
@pytest.mark.parametrize(("workers", "transformed"), [(0, False), (1, False), (0, True)])
def test_the_token_weighted_loss_is_that_of_one_rank(store, style, key, workers, transformed):
    table = torch.randn(257, 257, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def totals(batches):
        ids, labels = (torch.cat([batch[name].ravel() for batch in batches]) for name in names)
        return float(cross_entropy(table[ids], labels, reduction="sum")), int((labels >= 0).sum())

    names, dataset = ("input_ids", key), HDF5Dataset(store, style, with_index=True)
    dataset = dataset.with_transform(dict) if transformed else dataset
    ranks = by_rank(dataset, 2, 4, num_workers=workers)
    assert in_order(ranks, "index") == [*range(10), -1, -1]
    assert totals([b for rank in ranks for b in rank]) == pytest.approx(totals(list(dataset)))
    assert not ranks[3][-1].get("loss_mask", torch.zeros(1)).any()


def test_there_is_no_cursor(store):
    loader = evaluation_loader(HDF5Dataset(store, with_index=True), global_batch_size=4)
    next(iter(loader))
    assert in_order([loader], "index") == in_order([loader], "index") == list(range(10))
    assert not hasattr(loader, "state_dict")


@pytest.mark.parametrize("kind", ["fast", "transformed", "foreign"])
def test_a_mixture_gives_each_sample_of_each_source_whatever_the_weights(store, kind):
    dataset = HDF5Dataset(store, with_index=True, isolate_documents=True)
    sources = {"a": dataset[:3], "b": dataset[6:]}
    if kind == "foreign":
        sources["a"] = [dataset[n] | {"source_index": torch.tensor(0)} for n in range(3)]
    data = Mixture(sources, {"a": 1, "b": 0})
    ranks = by_rank(data.with_transform(dict) if kind == "transformed" else data, 2, 3)
    assert in_order(ranks, "index") == [0, 1, 2, 6, 7, 8, 9, -1, -1]
    assert in_order(ranks, "source_index") == [0, 0, 0, 1, 1, 1, 1, -1, -1]
    assert in_order(ranks, "labels")[-1] == [-100] * 16 and "use_cache" in ranks[0][0]


@pytest.mark.parametrize("labels", [3, 0.5, [3, 4], torch.tensor([3, 4])])
def test_filler_leaves_another_librarys_samples_as_they_are(labels):
    samples = [{"text": "x", "labels": labels}]
    [[[real]], [[filler]]] = by_rank(samples, 1, 2, collate_fn=list)
    assert real["labels"] is labels and (torch.as_tensor(labels) > 0).all()
    assert type(filler["labels"]) is type(labels) and filler["text"] == "x"
    assert (torch.as_tensor(filler["labels"]) == -100).all()


def test_filler_that_cannot_be_marked_and_an_empty_dataset_are_refused(tmp_path):
    unlabelled = HDF5Dataset(numbers(tmp_path / "s", 1))
    for dataset in (unlabelled, [(1, 2)], [{"labels": "cat"}]):
        assert len(by_rank(dataset, 2, 1)[0]) == 1
        with pytest.raises(h5store.UsageError, match="mark filler"):
            by_rank(dataset, 2, 2)
    with pytest.raises(h5store.UsageError, match="empty"):
        evaluation_loader(unlabelled[:0])
