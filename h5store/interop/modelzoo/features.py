"""From a folder's data_params.json and the shapes in its shards to a schema."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from pydantic import ValidationError

from h5store.core.schema import ATTACHED, MODEL_ZOO, Field, Json, Schema, TokenizerInfo
from h5store.errors import StoreError, UsageError
from h5store.storage.folder import Folder
from h5store.validation import explain

T = TypeVar("T")

PARAMS = "data_params.json"
PATHS = "img_path"  # the dataset that names images
CAUSAL = ("input_ids", "attention_mask", "labels")
SPANS = ("attention_span", "position_ids")
LLAVA = ("text_input_ids", "loss_mask", "labels", "key_padding_mask", "token_modality_idx")
DPO = tuple(side + name for side in ("chosen_", "rejected_") for name in CAUSAL)
MLM = (*CAUSAL, "masked_lm_positions", "masked_lm_mask")


class DatasetType(NamedTuple):
    """A dataset's type, and its shape after the first axis."""

    dtype: str
    shape: tuple[int, ...]


class NoNamesError(UsageError):
    """Nothing names the features. `usual` is what Model Zoo writes in that shape, if anything."""

    usual: tuple[str, ...] = ()


class NoLengthError(UsageError):
    """A corpus has no rows until it is given a length."""


def read_params(folder: Folder) -> Json:
    data = folder.read(PARAMS)
    try:
        params = {} if data is None else json.loads(data)
    except (ValueError, RecursionError) as error:
        raise StoreError(f"{folder.show(PARAMS)} is damaged: {error}.") from None
    if not isinstance(params, dict):
        raise StoreError(f"{folder.show(PARAMS)} is damaged: it holds no JSON object.")
    return params


def setting(params: Json, section: str, name: str, kind: type[T]) -> T | None:
    settings = params.get(section)
    value = settings.get(name) if isinstance(settings, dict) else None
    return value if isinstance(value, kind) else None


def schema_of(
    folder: Folder,
    params: Json,
    types: Mapping[str, DatasetType],
    seq_len: int | None,
    features: Sequence[str] | None,
) -> Schema:
    data = types["data"]
    if features is not None and not _are_names(features):
        raise UsageError(f"features must be a list of names, not {features!r:.60}.")
    if not data.shape:
        if features is not None:
            raise UsageError(f"{folder.shown} is a corpus, which has no features to name.")
        if seq_len is None:
            raise NoLengthError(
                f"{folder.shown} is a corpus: one run of tokens. Say how long its rows are, "
                "with seq_len= or --seq-len."
            )
        specs, kind = {"input_ids": DatasetType(data.dtype, (seq_len + 1,))}, "corpus"
        names, width = ["input_ids"], seq_len
    else:
        stacks = [types[name] for name in ("data", "labels") if name in types]
        if any(len(stack.shape) != 2 for stack in stacks):
            raise StoreError(f"{folder.shown}: its data is neither [tokens] nor [N, features, L].")
        width = data.shape[1]
        if seq_len not in (None, width):
            raise UsageError(f"The rows of {folder.shown} have {width} tokens, not {seq_len}.")
        rows = [DatasetType(dtype, shape[1:]) for dtype, shape in stacks for _ in range(shape[0])]
        names = _names(folder, params, features, len(rows), _usual(types, len(rows)))
        specs, kind = dict(zip(names, rows, strict=True)), _kind(names, "labels" in types)
        specs |= {name: types[name] for name in ("img_data_loc", "has_img") if name in types}
    details = {"kind": kind, "features": names, "seq_len": width} | _meanings(params, kind, names)
    image_token = _image_token(params)
    if PATHS in types and image_token is not None:
        details["image_token_id"] = image_token
    try:
        return Schema(
            layout=MODEL_ZOO.name,
            fields=tuple(Field(name=n, dtype=s.dtype, shape=s.shape) for n, s in specs.items()),
            tokenizer=_tokenizer(params),
            packing="best-fit" if kind == "causal" and "position_ids" in names else "none",
            images="paths" if PATHS in types else None,
            details=details,
        )
    except ValidationError as error:
        raise StoreError(
            f"{folder.shown} has features that cannot be read: {explain(error)}."
        ) from None


def _are_names(names: object) -> bool:
    return isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)


def _usual(types: Mapping[str, DatasetType], count: int) -> tuple[str, ...]:
    if PATHS in types or "labels" in types:
        names = (LLAVA + SPANS if PATHS in types else MLM)[:count]
        return names if len(names) == count else ()
    return {3: CAUSAL, 5: CAUSAL + SPANS, 6: DPO}.get(count, ())


def _names(
    folder: Folder,
    params: Json,
    given: Sequence[str] | None,
    count: int,
    usual: tuple[str, ...],
) -> list[str]:
    stated = params.get("features")
    if stated is not None and not _are_names(stated):
        raise StoreError(f"{folder.show(PARAMS)} is damaged: `features` is not a list of names.")
    if given is not None and stated is not None and list(given) != stated:
        raise UsageError(f"features is {list(given)}, and {folder.show(PARAMS)} says {stated}.")
    names = stated if given is None else list(given)
    if names is None:
        hint = f" In this shape, Model Zoo writes {','.join(usual)}." if usual else ""
        error = NoNamesError(
            f"No {PARAMS} names the {count} features of {folder.shown}. "
            f"Name them with features= or --features.{hint}"
        )
        error.usual = usual
        raise error
    failure = StoreError if given is None else UsageError
    if len(names) != count:
        raise failure(f"The shards of {folder.shown} have {count} features, not those of {names}.")
    taken = {"checksum", ATTACHED, "img_data_loc", "has_img"}
    if len(set(names) - taken) != count:
        raise failure(f"The features {names} must differ, and none may be in {sorted(taken)}.")
    return names


def _kind(names: Sequence[str], two_datasets: bool) -> str:
    features = set(names)
    if two_datasets:
        return "mlm" if features in (set(MLM), set(CAUSAL)) else "unknown"
    if features == set(DPO):
        return "dpo"
    if not features <= {*CAUSAL, *SPANS, *LLAVA} or len(features & set(SPANS)) == 1:
        return "unknown"
    needed = {"input_ids", "text_input_ids"}, {"attention_mask", "loss_mask"}, {"labels"}
    return "causal" if all(len(features & either) == 1 for either in needed) else "unknown"


def _meanings(params: Json, kind: str, names: Sequence[str]) -> Json:
    mask = "as stored"
    if kind == "causal" and setting(params, "processing", "inverted_mask", bool):
        # VSL pretraining flips real positions twice, which leaves all ones.
        twice = "position_ids" in names and setting(params, "setup", "mode", str) == "pretraining"
        mask = "all real" if twice else "inverted"
    return {"mask": mask, "pad_id": setting(params, "processing", "pad_id", int)}


def _image_token(params: Json) -> int | None:
    """Model Zoo registers its image token last. An export of h5store's names the one it has."""
    token = setting(params, "processing", "image_token_id", int)
    size = setting(params, "processing", "vocab_size", int)
    return size - 1 if token is None and size else token


def _tokenizer(params: Json) -> TokenizerInfo | None:
    name = setting(params, "processing", "huggingface_tokenizer", str)
    name = name or setting(params, "processing", "custom_tokenizer", str)
    size = setting(params, "processing", "vocab_size", int)
    pad = setting(params, "processing", "pad_id", int)
    eos = setting(params, "processing", "eos_id", int)
    if not name or size is None or pad is None:
        return None
    rules = setting(params, "h5store", "tokenizer", str) or ""
    return TokenizerInfo(name=name, fingerprint=rules, vocab_size=size, pad_id=pad, eos_id=eos)
