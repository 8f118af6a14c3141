"""Work round checkpoints that transformers 5 cannot resume from.

`save_pretrained` gives the weights of some models, such as LLaVA, their names from before
version 5, and the Trainer's resume does not map them back.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch.nn.modules.module import _IncompatibleKeys
from transformers import PreTrainedModel

from h5store.errors import StateError


@contextmanager
def current_weight_names(model: object) -> Iterator[None]:
    """Within this, a model that would be saved under older names keeps its own."""
    if not isinstance(model, PreTrainedModel) or not _saves_older_names(model):
        yield
        return
    vars(model)["save_pretrained"] = partial(model.save_pretrained, save_original_format=False)
    try:
        yield
    finally:
        del model.save_pretrained


def check_loaded(result: _IncompatibleKeys) -> None:
    """The Trainer only logs a checkpoint whose names differ, and trains on from other weights."""
    if result.missing_keys and result.unexpected_keys:
        raise StateError(
            f"The checkpoint has {result.unexpected_keys[0]} where the model has "
            f"{result.missing_keys[0]}, so its weights were not loaded."
        )


def _saves_older_names(model: PreTrainedModel) -> bool:
    from transformers.conversion_mapping import get_model_conversion_mapping  # new in version 5

    loaded_with = getattr(model, "_weight_conversions", None)
    return bool(loaded_with or get_model_conversion_mapping(model, add_legacy=False))
