"""Datasets, samplers and loaders for PyTorch that resume at the exact sample."""

from h5store.loaders.dataset import HDF5Dataset
from h5store.loaders.device import to_device
from h5store.loaders.evaluation import evaluation_loader
from h5store.loaders.loader import RestartableDataLoader
from h5store.loaders.mixture import Mixture
from h5store.loaders.sampler import ResumableSampler
from h5store.loaders.split import Split

__all__ = [
    "HDF5Dataset",
    "Mixture",
    "RestartableDataLoader",
    "ResumableSampler",
    "Split",
    "evaluation_loader",
    "to_device",
]
