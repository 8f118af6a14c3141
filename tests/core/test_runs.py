"""Runs and partitions, against listing every number."""

import numpy as np
import pytest

from h5store.core.runs import Partition


@pytest.mark.parametrize("count", [50, 50_000])
@pytest.mark.parametrize("bounds", [(-2, 15), (0, 1), (3, 4), (3, 9), (4, 12), (11, 15)])
def test_each_number_is_in_its_part_among_few_or_many(count, bounds):
    sizes = [3, 0, 1, 5, 0, 0, 3]
    listed = np.arange(len(sizes)).repeat(sizes)
    numbers = np.random.default_rng(0).integers(*bounds, count)
    assert Partition.of(sizes).parts(numbers).tolist() == listed[numbers.clip(0, 11)].tolist()
