"""Check a dataset against a model, and choose the last step of its batches."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch.nn import Module
from torch.utils.data import ConcatDataset, DataLoader

from h5store.batching.pipeline import Pipeline
from h5store.errors import UsageError
from h5store.loaders.models import probe, vision
from h5store.loaders.models.adapter import (
    BOUNDARY_KEYS,
    CHECKS,
    ModelAdapter,
    checked_by_user,
    if_checked,
)
from h5store.loaders.models.inspection import ModelInfo
from h5store.loaders.models.vocabulary import (
    check_embeddings,
    check_pretrained_vocabulary,
    check_tokenizer,
)
from h5store.loading.spec import Batched

B = TypeVar("B", bound=Batched)

# A model that does not take one of these has no use for it. The isolation check then tells
# whether documents stay apart all the same.
OPTIONAL_KEYS = ("position_ids", "token_type_ids", "use_cache", "seq_idx", *BOUNDARY_KEYS)
_ONE_PROCESS_A_GPU = "Start one process for each GPU with torchrun, or show this one a single GPU."


def for_model(
    dataset: B, model: Module, checked: Collection[str] = (), *, in_trainer: bool = False
) -> B:
    """Return the dataset with the model's adapter as its last step.

    `in_trainer`, nobody packs or mixes the dataset later. The batches then keep the keys that the
    model does not take, for the user's own loss, and the caller must keep those from the model.
    """
    checked = frozenset([checked] if isinstance(checked, str) else checked)
    if not checked <= set(CHECKS):
        raise UsageError(f"checked may name {', '.join(CHECKS)}, not {sorted(checked)}.")
    info = ModelInfo(model)
    spec = dataset.spec.with_pipelines(
        lambda pipeline: vision.with_checked_images(pipeline, info, "images" in checked)
    )
    sources = spec.active
    varlen = any(source.style.varlen for source in sources)
    adapter = _adapter(info, sources, varlen, checked)
    if spec.isolated:
        problem = _isolation_problem(adapter, info, sources)
        if problem:
            raise UsageError(problem)
    elif not in_trainer and any(source.can_isolate for source in sources):
        # While the model is at hand.
        adapter = replace(adapter, isolation_problem=_isolation_problem(adapter, info, sources))
    if in_trainer and not info.scattered:
        unwanted = frozenset(filter(info.takes, adapter.unwanted_keys))
        adapter = replace(adapter, unwanted_keys=unwanted)
    return dataset.with_spec(replace(spec, last_step=adapter))


def adapt_loader(loader: DataLoader[object], model: Module, tokenizer: object = None) -> None:
    """Make a trainer's loader give a model's batches."""

    def adapted(dataset: Batched) -> Batched:
        check_tokenizer(dataset, tokenizer)
        return for_model(dataset, model, checked_by_user(dataset), in_trainer=True)

    change_dataset(loader, adapted)


def change_dataset(loader: DataLoader[object], change: Callable[[Batched], Batched]) -> None:
    """Change how a loader makes batches, from its next pass on. Its cursor stays where it is.

    A loader that has nothing of h5store's data is left alone.
    """
    old: object = loader.dataset
    owner = getattr(loader.collate_fn, "__self__", None)
    changed = through_wrappers(old, change)
    if isinstance(owner, Batched) and loader.collate_fn == owner.collate:
        loader.collate_fn = (changed if owner is old else change(owner)).collate
    loader.__dict__["dataset"] = changed  # DataLoader refuses a plain assignment


def through_wrappers(dataset: Any, change: Callable[[Batched], Batched]) -> Any:
    """Change the datasets inside wrappers such as torch's Subset, in copies of the wrappers."""
    if isinstance(dataset, Batched):
        return change(dataset)
    if isinstance(dataset, ConcatDataset):
        dataset = copy.copy(dataset)
        dataset.datasets = [through_wrappers(one, change) for one in dataset.datasets]
        return dataset
    inner = getattr(dataset, "__dict__", {}).get("dataset")
    changed = inner if inner is None else through_wrappers(inner, change)
    if changed is not inner:
        dataset = copy.copy(dataset)
        vars(dataset)["dataset"] = changed
    return dataset


def _adapter(
    model: ModelInfo, sources: Sequence[Pipeline], varlen: bool, checked: frozenset[str]
) -> ModelAdapter:
    """Without `sources`, it is what a model needs of batches of text, whatever their store."""
    has_images = any(source.images for source in sources)
    if has_images and model.splits_batches:
        raise UsageError(
            f"nn.DataParallel would part the images from their rows. {_ONE_PROCESS_A_GPU}"
        )
    stores = [source.view.store for source in sources]
    id_limit = check_embeddings(model, stores)
    if "vocabulary" not in checked:
        check_pretrained_vocabulary(model, stores)
    causal = any(one.view.store.layout.next_token and one.style.name != "mlm" for one in sources)
    if model.has_head("ForCausalLM", "LMHeadModel") and "labels" not in checked:
        for source in sources:
            if source.view.store.layout.has_target_sequence or source.style.name == "mlm":
                raise UsageError(
                    f"{model.name} predicts each next token, and the labels of seq2seq and 'mlm' "
                    "batches are other ones. Load texts or completions in the style 'hf'. "
                    + if_checked("labels", "your own code makes the labels or the loss")
                )
    # These tell padding by its id, and not by the mask.
    needs_own_pad = model.has_head("ForSequenceClassification") or model.counts_from_padding
    pad_id = getattr(model.text_config, "pad_token_id", None)
    needs_boundaries = model.uses_flash_attention or "cu_seq_lens_q" in model.parameters
    by_place = getattr(model.text_config, "attn_temperature_tuning", False)  # Llama 4
    knows_positions = model.has_mrope or model.counts_from_padding  # even under left padding
    return ModelAdapter(
        model.name,
        adds_boundaries=needs_boundaries,
        adds_positions="position_ids" in model.parameters and not knows_positions,
        unwanted_keys=_unwanted_keys(model, needs_boundaries or varlen),
        image_keys=vision.image_keys(model, has_images),
        longest_packed_row=getattr(model.text_config, "floor_scale", None) if by_place else None,
        checked=checked,
        pad_id=pad_id if needs_own_pad and not has_images else None,
        id_limit=id_limit,
        may_copy=model.is_encoder_decoder and causal and "labels" not in checked,
        needs_masking=model.has_head("ForMaskedLM") and causal and "labels" not in checked,
    )


def _unwanted_keys(model: ModelInfo, keeps_boundaries: bool) -> frozenset[str]:
    if not model.takes("input_ids"):
        return frozenset()  # the user's code takes the batch apart
    unwanted = {key for key in OPTIONAL_KEYS if not model.takes(key)}
    # Where nothing reads them, they would only be scattered wrongly or cause recompiling.
    if not keeps_boundaries and (model.compiled or model.scattered) and model.attention:
        unwanted.update(BOUNDARY_KEYS)
    return frozenset(unwanted)


def _isolation_problem(adapter: ModelAdapter, model: ModelInfo, sources: Sequence[Pipeline]) -> str:
    """Say what speaks against isolated rows in this model, and what to do."""
    varlen = any(source.style.varlen for source in sources)
    if model.splits_batches and (adapter.adds_boundaries or varlen):
        return f"nn.DataParallel would cut the list of document boundaries. {_ONE_PROCESS_A_GPU}"
    if model.is_encoder_decoder:
        problem = f"In {model.name}, an encoder-decoder model, packed documents see each other."
        return f"{problem} {probe.ADVICE}"
    if varlen and adapter.longest_packed_row:  # a later batch could be too long
        return adapter.too_long()
    problem = vision.packing_problem(model) if any(source.images for source in sources) else ""
    if problem or "isolation" in adapter.checked:
        return problem
    return probe.isolation_problem(model, adapter, varlen)


def check_isolation(model: Module, *, varlen: bool = False) -> None:
    """Raise a UsageError unless the documents of a packed row are independent in this model.

    The model gets batches as `dataset.for_model(model)` makes them with this `varlen`, and returns
    logits or hidden states. Its weights, its mode and all random states stay as they were.
    """
    info = ModelInfo(model)
    problem = probe.isolation_problem(info, _adapter(info, [], varlen, frozenset()), varlen)
    if problem:
        raise UsageError(problem)
