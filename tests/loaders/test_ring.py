import pytest
import torch
from made import numbers

from h5store.loaders import HDF5Dataset, RestartableDataLoader


@pytest.mark.parametrize(("workers", "prefetch"), [(1, 1), (2, 3)])
def test_batches_stay_right_after_their_slots_are_used_again(tmp_path, workers, prefetch):
    dataset = HDF5Dataset(numbers(tmp_path, 2001))
    options = {"num_workers": workers, "prefetch_factor": prefetch, "persistent_workers": True}
    loader = RestartableDataLoader(dataset, 2, **options)
    first = next(iter(loader))  # this pass leaves requests behind
    batches = [first, *loader, *loader]
    assert torch.cat([batch["value"] for batch in batches]).tolist() == [*range(2001)] * 2
