"""Ask a model whether it keeps packed documents apart."""

import torch

from h5store.errors import UsageError
from h5store.loaders.models import choosing, probe
from h5store.loaders.models.inspection import inspect_model


def check_isolation(model: torch.nn.Module, *, varlen: bool = False) -> None:
    """Raise a UsageError unless the documents of a packed row are independent in this model.

    The model gets batches as `dataset.for_model(model)` makes them with this `varlen`, and returns
    logits or hidden states. Its weights, its mode and all random states stay as they were.
    """
    info = inspect_model(model)
    problem = probe.isolation_problem(info, choosing.plain_adapter(info, varlen), varlen)
    if problem:
        raise UsageError(problem)
