"""Datasets, samplers and loaders for PyTorch that resume at the exact sample."""

from h5store.loaders.convenience import calibration_loader, text_loader
from h5store.loaders.dataset import HDF5Dataset, Mixture, Split
from h5store.loaders.device import to_device
from h5store.loaders.evaluation import evaluation_loader
from h5store.loaders.llava import LlavaHDF5MapDataProcessor, LlavaHDF5MapDataProcessorConfig
from h5store.loaders.loader import RestartableDataLoader
from h5store.loaders.models.choosing import check_isolation
from h5store.loaders.sampler import ResumableSampler

__all__ = [
    "HDF5Dataset",
    "LlavaHDF5MapDataProcessor",
    "LlavaHDF5MapDataProcessorConfig",
    "Mixture",
    "RestartableDataLoader",
    "ResumableSampler",
    "Split",
    "calibration_loader",
    "check_isolation",
    "evaluation_loader",
    "text_loader",
    "to_device",
]
