"""Refuse the trainers, versions and arguments with which a loader would not work as it says."""

import functools
import warnings
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import TypeVar, cast

from packaging.version import Version
from transformers import Trainer, TrainingArguments

from h5store.errors import UsageError
from h5store.loaders.evaluation import OnceLoader
from h5store.loaders.loader import RestartableDataLoader
from h5store.loading.spec import sources_of

F = TypeVar("F", bound=Callable[..., None])

SFT, DPO, REWARD, KTO = "SFTTrainer", "DPOTrainer", "RewardTrainer", "KTOTrainer"
# Some private methods that the trainers override differ before these.
_OLDEST = {"transformers": "5.21", "trl": "1.14.2"}  # pyproject.toml's trainer extra has the first
_OWN_ORDER_ADVICE = (
    "Use it without the mixin, on a datasets.Dataset. To sample from stored prompts in a loop of "
    "your own, load a store that was prepared with --task prompt."
)


def check_class(trainer_class: type, mixin: type) -> None:
    """Refuse a trainer that chooses its own samples, as GRPO does to repeat each prompt."""
    classes = trainer_class.__mro__
    for position, owner in enumerate(classes[: classes.index(Trainer)]):
        if owner.__module__.startswith("h5store.") or _trl_name(owner) == KTO:
            continue  # KTO's sampler only keeps samples beside their KL partners
        methods = ["_get_train_sampler"]
        if position > classes.index(mixin):  # an earlier class still runs, and may call the mixin
            methods.append("get_train_dataloader")
        for method in methods:
            if method in vars(owner):
                raise UsageError(
                    f"{owner.__name__} needs its own sampler: it overrides {method}, and "
                    f"train_loader would take its place. {_OWN_ORDER_ADVICE}"
                )
    base = trl_base(trainer_class)
    if base not in (None, SFT, DPO, REWARD, KTO):
        raise UsageError(
            f"h5store does not know the batches that {base} needs. Of TRL, it serves {SFT}, "
            f"{DPO}, {REWARD} and {KTO}. Use this one without the mixin."
        )


def trl_base(trainer_class: type) -> str | None:
    """Return which of TRL's trainers a class builds on, or None if it is not from TRL.

    It tells by name, so that TRL need not be installed.
    """
    names = list(filter(None, map(_trl_name, trainer_class.__mro__)))
    for name in names:
        if name in (SFT, DPO, REWARD, KTO):
            return name
    return next(iter(names), None)


def _trl_name(owner: type) -> str | None:
    return owner.__name__ if owner.__module__.startswith("trl.") else None


def reference_by_position(constructor: F) -> F:
    """Let a `(model, args)` constructor take `(model, ref_model, args)`, as DPO's and KTO's do."""

    @functools.wraps(constructor)
    def construct(trainer: Trainer, *positional: object, **options: object) -> None:
        has_second = len(positional) > 1 and not isinstance(positional[1], TrainingArguments)
        if has_second and trl_base(type(trainer)) in (DPO, KTO):
            model, reference, *rest = positional
            constructor(trainer, model, *rest, ref_model=reference, **options)
        else:
            constructor(trainer, *positional, **options)

    return cast(F, construct)


def check_loaders(train_loader: object, eval_loader: object, options: Mapping[str, object]) -> None:
    if not isinstance(train_loader, RestartableDataLoader):
        kind = type(train_loader).__name__
        raise UsageError(f"train_loader must be a RestartableDataLoader, not a {kind}.")
    for loader in each_of(eval_loader):
        if not isinstance(loader, OnceLoader):
            kind = type(loader).__name__
            raise UsageError(f"eval_loader must come from evaluation_loader(), not be a {kind}.")
    unused = {"train_dataset": "train_loader holds the data"}
    if eval_loader:
        unused["eval_dataset"] = "eval_loader holds the data"
    if options.get("eval_dataset") is None:
        unused["data_collator"] = "give it to the loader as collate_fn"
    for name, reason in unused.items():
        if options.get(name) is not None:
            raise UsageError(f"{name} would not be used: {reason}.")


def each_of(data: object) -> list[object]:
    """Return the data sets or loaders in an argument that may be one, a dict of them, or None."""
    values = data.values() if isinstance(data, dict) else [data]
    return [value for value in values if value is not None]


def check_sampling(args: TrainingArguments, loader: RestartableDataLoader) -> None:
    """The order is part of the loader's state, so only the loader can group by length."""
    strategy = args.train_sampling_strategy
    groups_by_length = loader.batch_sampler.snapshot().stream.length_groups
    if strategy in ("random", "sequential") or groups_by_length:
        return
    problem = f"train_sampling_strategy={strategy!r} has no effect, since train_loader decides."
    views = sources_of(loader.dataset).views.values()
    if views and all(view.store.schema.unit == "documents" for view in views):
        raise UsageError(f"{problem} Give the loader group_by_length=True.")
    warnings.warn(
        f"{problem} For less padding, give the loader trim_padding=True, or unpacked documents "
        "and group_by_length=True.",
        stacklevel=3,
    )


def check_version(library: str) -> None:
    installed, oldest = metadata.version(library), _OLDEST[library]
    if Version(installed).release < Version(oldest).release:
        raise UsageError(
            f"h5store's trainers need {library} {oldest} or later, and {installed} is installed. "
            f"Run pip install '{library}>={oldest}'. The rest of h5store works with this version."
        )
