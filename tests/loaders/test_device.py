from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from made import store_of
from torch.nn.utils.rnn import pack_sequence

import h5store
from h5store.loaders import HDF5Dataset, RestartableDataLoader, evaluation_loader, to_device

Pair = namedtuple("Pair", "ids name")


@dataclass(frozen=True)
class Box:
    ids: torch.Tensor


def test_to_device_moves_every_tensor_keeps_the_containers_and_changes_nothing():
    ids = torch.arange(3)
    batch = OrderedDict(a=[ids, (ids, None)], b=Pair(ids, "x"), c=Box(ids), d=pack_sequence([ids]))
    moved = to_device(batch, "meta")
    assert type(moved) is OrderedDict and moved["b"].name == "x" and moved["a"][1][1] is None
    for one, device in ((moved, "meta"), (batch, "cpu")):
        tensors = [one["a"][0], one["a"][1][0], one["b"].ids, one["c"].ids, one["d"].data]
        assert {tensor.device.type for tensor in tensors} == {device}
    assert moved["d"].batch_sizes.device.type == "cpu"
    with pytest.raises(h5store.UsageError, match="device='gpu'"):
        to_device(batch, "gpu")


@pytest.mark.parametrize("workers", [0, 1])
def test_loaders_move_all_but_use_cache(tmp_path, workers):
    dataset = HDF5Dataset(store_of(tmp_path / "s", ["ab", "cde"], packing="best-fit"))
    options = {"batch_size": 2, "device": "meta", "num_workers": workers}
    loader = RestartableDataLoader(dataset, **options)
    for batch in [loader.peek(), *loader, *evaluation_loader(dataset, **options)]:
        assert not batch.pop("use_cache")
        assert batch["input_ids"].shape == (1, 16) and all(
            v.is_meta for v in batch.values() if type(v) is not int
        )
