"""The dataset and the mixture, with numpy as their array library."""

from h5store.batching.backend import NUMPY
from h5store.loading.dataset import BaseDataset
from h5store.loading.mixture import BaseMixture
from h5store.loading.split import Split as Split


class Dataset(BaseDataset):
    __doc__ = BaseDataset.__doc__

    backend = NUMPY


class Mixture(BaseMixture):
    __doc__ = BaseMixture.__doc__

    backend = NUMPY
    _dataset_type = Dataset
