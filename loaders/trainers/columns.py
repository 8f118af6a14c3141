"""Keep a batch's columns from a model that does not take them. The loss still gets them."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

from torch.nn import Module

from h5store.batching.pipeline import Pipeline
from h5store.loaders.models.choosing import OPTIONAL_KEYS
from h5store.loaders.models.inspection import ModelInfo
from h5store.loading.spec import Batched

# A model does without these, and they do no harm to one that takes any keyword.
_DISPENSABLE = {"index", "source_index", "completion_mask", "label", *OPTIONAL_KEYS}


def pipelines_of(dataset: object) -> list[Pipeline]:
    """Another library's dataset has none."""
    return list(dataset.spec.pipelines.values()) if isinstance(dataset, Batched) else []


def column_keys(dataset: object) -> set[str]:
    """Return the keys of a batch that come from columns."""
    keys: set[str] = set()
    for pipeline in pipelines_of(dataset):
        kinds = pipeline.batcher.kinds
        if not pipeline.view.store.layout.sequences:  # the user's own fields are all there is
            keys |= {name for name, kind in kinds.items() if kind == "listed"}
            continue
        keys |= {*kinds, *(f"{name}_length" for name, kind in kinds.items() if kind == "ragged")}
    return keys


def hiding_columns(dataset: object, models: Iterable[object]) -> ExitStack:
    """Until the result is closed, each model gets only the columns that its forward names.

    `**kwargs` does not count: transformers hands those on to its attention and its loss, where a
    column such as `source` or `dropout` would be taken for an argument.
    """
    hooks = ExitStack()
    for model in models:
        if not isinstance(model, Module):
            continue
        info = ModelInfo(model)
        hidden = column_keys(dataset)
        if not info.takes_any_key and pipelines_of(dataset):
            hidden |= _DISPENSABLE
        hidden -= info.parameters
        if hidden:
            hook = partial(_without_keys, frozenset(hidden))
            hooks.enter_context(info.module.register_forward_pre_hook(hook, with_kwargs=True))
    return hooks


def _without_keys(
    hidden: frozenset[str], module: Module, positional: object, keywords: dict[str, object]
) -> tuple[object, dict[str, object]]:
    return positional, {key: keywords[key] for key in keywords if key not in hidden}
