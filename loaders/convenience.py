"""The loaders that can start from raw text. No other module here imports `preprocess`.

A calibration loader has no cursor, since quantizers peek at it and then read it several times.
"""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from h5store.batching.backend import Batch
from h5store.batching.collate import Collator
from h5store.core.samples import Fields
from h5store.errors import Error, UsageError
from h5store.format import manifest
from h5store.hashing import Indices, key
from h5store.inspection import tracing
from h5store.loaders.backend import TORCH
from h5store.loaders.dataset import HDF5Dataset, Mixture
from h5store.loaders.device import Device
from h5store.loaders.evaluation import OnceLoader, OnceSampler
from h5store.loaders.loader import RestartableDataLoader
from h5store.loaders.models.vocabulary import check_tokenizer
from h5store.loading.mixture import slots_by_source
from h5store.loading.spec import Batched, check_backend, size_of, sources_of
from h5store.opening import open_store
from h5store.order.shuffle import shuffled
from h5store.packing.fit import rules_of
from h5store.packing.truncation import EMPTY
from h5store.preprocess import Settings, prepare
from h5store.preprocess.api import SummaryWarning, settings_and_loaded
from h5store.preprocess.calibration import choose
from h5store.preprocess.documents.from_records import recognise_inputs, record_files
from h5store.preprocess.inputs.finding import find_inputs, names_files
from h5store.preprocess.inputs.hugging_face import is_dataset
from h5store.preprocess.keys import folded
from h5store.preprocess.records.record_fn import RecordInputs
from h5store.preprocess.tokenize import tokenizer as tokenizers
from h5store.preprocess.tokenize.tokenizer import Loaded
from h5store.source import Source
from h5store.storage.folder import Location
from h5store.tokenizer import BYTES
from h5store.validation import integer
from h5store.views.view import View

_NOT_FOR_CALIBRATION = {"limit", "packing", "overlong", "on_error", "splits", "compact", "workers"}
_NOT_FOR_CALIBRATION |= {"keep_columns", "compress", "where"}
_FLAGS_AS_KEYWORDS = "(text_loader takes each flag as a keyword, as in seq_len=.)"
_SPLITS = ("calibration", "train")
_DEFAULT_SEQ_LEN = 2048  # where the source has no row length of its own
_BLOCK = 256

Options = dict[str, Any]  # a loader's keywords


class _Calibrating(Settings):
    default_splits = _SPLITS


class _Choice(NamedTuple):
    """Which rows to calibrate on."""

    num_samples: int
    seed: int | None  # None takes the first ones
    seq_len: int | None
    full_rows: bool


class CalibrationLoader(OnceLoader):
    """Gives every rank all of its rows, on every pass."""

    def __init__(
        self,
        dataset: Batched | list[Batch],
        batch_size: int,
        order: Indices | None = None,
        **options: Any,
    ) -> None:
        self._views, self._order = list(sources_of(dataset).views.values()), order
        options.setdefault("trim_padding", bool(self._views) and all(map(_has_tokens, self._views)))
        super().__init__(dataset, OnceSampler(dataset, batch_size, None, 0, 1, order), **options)

    @cached_property
    def texts(self) -> list[str | None]:
        """The chosen texts, or None for each that is not known."""
        texts = []
        for view in self._views:
            rows = view.rows(np.arange(view.size)).tolist()
            texts += [tracing.text(view.store, row) for row in rows]
        return texts if self._order is None else [texts[index] for index in self._order]


def text_loader(
    source: object,
    tokenizer: object,
    seq_len: int = 512,
    batch_size: int | None = 8,
    shuffle: bool = True,
    num_workers: int = 2,
    split: str = "train",
    text_column: str = "text",
    *,
    cache_dir: Location | None = None,
    **options: Any,
) -> RestartableDataLoader:
    """Return a resumable loader of padded rows, from raw text in one call.

    A long text takes several rows. A long conversation is an error until `overlong` is given.

    `source` is what `prepare` takes, or a list of texts. The store is kept under `cache_dir`
    (default: $H5STORE_CACHE, else ~/.cache/h5store) by its content and settings. If several ranks
    call this at once, one prepares and the rest wait. Other keywords are the fields of `Settings`
    or go to `RestartableDataLoader`.
    """
    given = _take_settings(options)
    source = _as_records(source, text_column)
    source = list(source) if isinstance(source, Iterator) else source  # it is read twice
    defaults = {"packing": "none", "compact": True, "seq_len": seq_len}
    # "train" is also what a data set gives by default, and files have no splits.
    defaults["split"] = None if split == "train" else split
    settings, loaded = _settings(tokenizer, defaults | given)
    if settings.splits:
        raise UsageError("text_loader makes one store. For splits, call prepare.")
    inputs = find_inputs(source, settings)
    records = RecordInputs.of(inputs)
    columns = {folded(name) for record in records.first[:16] for name in record}
    if text_column != "text" or ("text" in columns and settings.task in (None, "text")):
        settings = settings.model_copy(update={"text_column": text_column})
    loaded = tokenizers.load(settings.tokenizer, False) if loaded is None else loaded
    documents = record_files(settings, records, recognise_inputs(settings, records), loaded)
    out = os.path.join(_cache_folder(cache_dir), documents.content_key())
    if not _is_store(out):
        try:
            with warnings.catch_warnings(action="ignore", category=SummaryWarning):
                prepare(source, out, config=settings, tokenizer=loaded or settings.tokenizer)
        except Error:
            if not _is_store(out):  # where there are no locks, another rank may finish first
                raise
    batch_size = None if options.get("global_batch_size") else batch_size
    dataset = HDF5Dataset(out)
    _warn_of_losses(dataset.store.info()["summary"], out)
    return RestartableDataLoader(dataset, batch_size, shuffle, num_workers=num_workers, **options)


def _cache_folder(cache_dir: Location | None) -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "h5store")
    return os.path.expanduser(cache_dir or os.environ.get("H5STORE_CACHE") or default)


def _warn_of_losses(summary: Mapping[str, Any], path: str) -> None:
    lost = [f"{count:,} ({why})" for why, count in summary["dropped"].items() if why != EMPTY]
    if lost:
        warnings.warn(f"Records were left out: {', '.join(lost)}. See {path}.", stacklevel=3)
    for code, warning in zip(summary.get("warning_codes", ()), summary["warnings"], strict=False):
        if code != "padding":  # padded rows are what was asked for
            warnings.warn(f"{warning} {_FLAGS_AS_KEYWORDS}", SummaryWarning, stacklevel=3)


def calibration_loader(
    source: object,
    tokenizer: object = None,
    *,
    num_samples: int = 512,
    seq_len: int | None = None,
    batch_size: int = 1,
    shuffle: bool = True,
    seed: int = 0,
    full_rows: bool = False,
    text_column: str | None = None,
    split: str | Sequence[str] | Mapping[str, str] | None = None,
    device: Device | None = None,
    **options: Any,
) -> CalibrationLoader:
    """Return `num_samples` rows for post-training quantization, the same on every pass.

    `source` is a store, a dataset or view, a Mixture, what `prepare` takes, or a list of texts.
    Rows are chosen by `seed`, or in order without `shuffle`. A batch is padded to its longest row;
    with `full_rows`, every row has `seq_len` real tokens. Of several splits, it takes
    "calibration", else "train". `loader.texts` has the chosen texts. Other keywords are the fields
    of `Settings` or DataLoader's.
    """
    choice = _Choice(
        num_samples=integer("num_samples", num_samples, 0),
        seed=integer("seed", seed) if shuffle else None,
        seq_len=seq_len,
        full_rows=full_rows,
    )
    given = _take_settings(options)
    refused = sorted(given.keys() & _NOT_FOR_CALIBRATION)
    if refused:
        raise UsageError(f"calibration_loader takes no {refused[0]}.")
    source, split = _choose_split(source, _one_split(split))
    if text_column:
        given["text_column"] = text_column
    if split:
        given["split"] = split
    options |= {"batch_size": batch_size, "device": device}
    if _names_stores(source):
        source = HDF5Dataset(cast(Sequence[Location], source))
    if isinstance(source, Batched):
        if given:
            raise UsageError(f"The source is prepared already, so leave {next(iter(given))} out.")
        loader = _from_prepared(source, tokenizer, choice, options)
    else:
        loader = _from_records(source, tokenizer, choice, given, options)
    rows = size_of(loader.dataset)
    if not choice.num_samples:
        warnings.warn("num_samples is 0, so there is nothing to calibrate on.", stacklevel=2)
    elif rows < choice.num_samples:
        warnings.warn(
            f"num_samples is {choice.num_samples:,}, but there are only {rows:,}.", stacklevel=2
        )
    return loader


def _from_prepared(
    dataset: Batched, tokenizer: object, choice: _Choice, options: Options
) -> CalibrationLoader:
    check_backend(dataset, TORCH)
    if tokenizer is not None:
        _check_tokenizer(dataset, tokenizer)
    if choice.seq_len is not None:
        choice = choice._replace(seq_len=integer("seq_len", choice.seq_len, 1))
    if isinstance(dataset, Mixture):
        return _of_mixture(dataset, choice, options)
    assert isinstance(dataset, HDF5Dataset)
    return CalibrationLoader(_choose(dataset, choice, _is_whole_concat(dataset)), **options)


def _from_records(
    source: object, tokenizer: object, choice: _Choice, given: dict[str, object], options: Options
) -> CalibrationLoader:
    seq_len = _DEFAULT_SEQ_LEN if choice.seq_len is None else choice.seq_len
    settings, loaded = _settings(tokenizer, given | {"seq_len": seq_len})
    settings = _Calibrating.model_validate(settings.model_dump())
    records = _as_records(source, settings.text_column or "text")
    is_empty = isinstance(records, list) and not records
    inputs = [] if is_empty else find_inputs(records, settings)
    if not inputs or not choice.num_samples:
        return CalibrationLoader([], **options)
    chosen = choose(inputs, settings, loaded, choice.num_samples, choice.seed, choice.full_rows)
    loader = CalibrationLoader(HDF5Dataset(chosen), **options)
    loader.texts = chosen.texts
    return loader


def _settings(tokenizer: object, values: Mapping[str, object]) -> tuple[Settings, Loaded]:
    settings, loaded, _ = settings_and_loaded({**values, "tokenizer": tokenizer or ""})
    return settings, loaded


def _take_settings(options: Options) -> dict[str, object]:
    """Remove the fields of `Settings` from a loader's keywords, and return them."""
    return {name: options.pop(name) for name in list(options) if name in Settings.model_fields}


def _check_tokenizer(dataset: Batched, tokenizer: object) -> None:
    settings, loaded = _settings(tokenizer, {})
    if loaded is None:
        loaded = tokenizers.load(settings.tokenizer, False)
    if loaded is not None:
        check_tokenizer(dataset, loaded)
        return
    for pipeline in dataset.spec.pipelines.values():  # the given one is the built-in tokenizer
        stored = pipeline.schema.tokenizer
        if stored and stored.fingerprint not in ("", BYTES):
            path = pipeline.view.store.path
            raise UsageError(f"{path} holds the ids of {stored.name}, not those of {BYTES}.")


def _names_stores(source: object) -> bool:
    listed = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(one, Source) or _is_store(one) for one in listed)


def _choose_split(source: object, split: str | None) -> tuple[object, str | None]:
    """Take the split out of a dict or a folder of stores. Otherwise it is left to the reader."""
    if isinstance(source, Mapping) and not is_dataset(source):
        return source[_split_name(list(source), split)], None
    if isinstance(source, str | os.PathLike) and _stores_in(source):
        return os.path.join(source, _split_name(_stores_in(source), split)), None
    return source, split


def _is_store(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    return os.path.isfile(os.path.join(os.path.expanduser(path), manifest.NAME))


def _stores_in(folder: Location) -> list[str]:
    folder = os.path.expanduser(folder)
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    return [name for name in names if _is_store(os.path.join(folder, name))]


def _as_records(source: object, column: str) -> object:
    """Turn texts into records. Strings that all name data files stay as they are."""
    if isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable):
        return source
    if isinstance(source, Iterator):
        return ({column: one} if one is None or isinstance(one, str) else one for one in source)
    if is_dataset(source) or hasattr(source, "columns"):
        return source
    if any(isinstance(item, str) for item in islice(source, 16)) and not names_files(source):
        return [{column: text} for text in source]
    return source


def _one_split(split: str | Sequence[str] | Mapping[str, str] | None) -> str | None:
    if split is None or isinstance(split, str):
        return split
    if isinstance(split, Mapping):
        return split[_split_name(list(split), None)]
    name = _split_name(list(dict.fromkeys(one.partition("[")[0] for one in split)), None)
    return "+".join(one for one in split if one.partition("[")[0] == name)


def _split_name(names: list[str], wanted: str | None) -> str:
    if not wanted and len(names) == 1:
        return names[0]
    choices = [wanted] if wanted else list(_SPLITS)
    for name in choices:
        if name in names:
            return name
    missing = " or ".join(map(repr, choices))
    raise UsageError(f"There is no split {missing}, only {', '.join(names) or 'none'}.")


def _of_mixture(mixture: Mixture, choice: _Choice, options: Options) -> CalibrationLoader:
    """Each source gives its share of the rows, and none gives a row twice."""
    for name, source in mixture.sources.items():
        if not isinstance(source, HDF5Dataset):
            raise UsageError(f"To calibrate on a Mixture, source {name!r} must be an HDF5Dataset.")
    slots = slots_by_source(mixture, choice.num_samples, equal_lengths=choice.full_rows)
    all_concat = all(_is_whole_concat(mixture.sources[name]) for name in slots)
    parts = {}
    for name, own_slots in slots.items():
        part = _choose(
            mixture.sources[name], choice._replace(num_samples=len(own_slots)), all_concat
        )
        if len(part) < len(own_slots):
            warnings.warn(
                f"The share of {name!r} is {len(own_slots):,} rows, and it has only {len(part):,}.",
                stacklevel=3,
            )
        if len(part):
            parts[name] = part
    if not parts:
        return CalibrationLoader([], **options)
    order = np.argsort(np.concatenate([slots[name][: len(part)] for name, part in parts.items()]))
    return CalibrationLoader(Mixture(parts), order=order, **options)


def _choose(dataset: HDF5Dataset, choice: _Choice, may_recut: bool) -> HDF5Dataset:
    """Return the chosen samples, each with at most `seq_len` tokens."""
    if dataset.pipeline.view.store.layout.paired:
        raise UsageError(
            f"{dataset.store.path} holds preference pairs, and a quantizer takes one input_ids. "
            "Give calibration_loader the files, and name one side's column as text_column."
        )
    width = None  # to cut the samples to
    if dataset.pipeline.schema.unit == "documents":
        dataset, width = _from_documents(dataset, choice)
    elif choice.seq_len is not None:
        dataset, width = _from_rows(dataset, choice.seq_len, choice.full_rows, may_recut)
    chosen = dataset.select(list(islice(_candidates(dataset, choice, width), choice.num_samples)))
    if width is None:
        return chosen
    pipeline = chosen.pipeline
    if not pipeline.schema.images:
        return chosen.with_transform(partial(_cut, width=width, collator=pipeline.batcher.collator))
    if pipeline.schema.unit == "rows" or (chosen.lengths > width).any():
        raise UsageError(f"Rows with images cannot be cut to seq_len={width}. Leave it out.")
    return chosen


def _from_documents(dataset: HDF5Dataset, choice: _Choice) -> tuple[HDF5Dataset, int | None]:
    """Return the documents joined into full rows, or the width to cut each of them to."""
    schema = dataset.pipeline.schema
    if schema.images and choice.full_rows:
        raise UsageError("Documents with images cannot be cut into full rows. Leave full_rows out.")
    if choice.seq_len is None and (schema.images or not _has_tokens(dataset.pipeline.view)):
        return dataset, None
    seq_len = choice.seq_len or _DEFAULT_SEQ_LEN
    if choice.full_rows and dataset.pipeline.view.store.layout.packable and len(dataset):
        if not rules_of(schema).splittable:
            raise UsageError(
                f"full_rows would cut the prompts and replies of {dataset.store.path} into "
                "fragments. Leave it out, or give calibration_loader the files."
            )
        return dataset.pack(seq_len, "concat"), None
    return dataset, seq_len


def _from_rows(
    dataset: HDF5Dataset, seq_len: int, full_rows: bool, may_recut: bool
) -> tuple[HDF5Dataset, int | None]:
    """Return the dataset in rows of that length, or the width to cut its rows to."""
    store = dataset.pipeline.view.store
    if may_recut:
        return dataset.with_view(View(open_store(store, seq_len=seq_len))), None
    if not store.width:
        return dataset, seq_len
    width = store.width[0]
    if seq_len < width:
        return dataset, seq_len
    if seq_len > width and (full_rows or store.schema.packing == "concat"):
        raise UsageError(
            f"seq_len is {seq_len}, and these rows have {width} tokens. For a view of a concat "
            f"store, start from HDF5Dataset(path, seq_len={seq_len})."
        )
    return dataset, None


def _is_whole_concat(dataset: HDF5Dataset) -> bool:
    """Say whether its tokens can be cut into rows of another length."""
    view = dataset.pipeline.view
    is_whole = (
        not view.parents and len(view.store.leaves) == 1 and view.store.leaves[0].width is not None
    )
    return is_whole and view.store.schema.packing == "concat"


def _has_tokens(view: View) -> bool:
    return bool(view.store.layout.sequences)


def _candidates(dataset: HDF5Dataset, choice: _Choice, width: int | None) -> Iterator[int]:
    view = dataset.pipeline.view
    for start in range(0, len(dataset), _BLOCK):
        indices: Indices = np.arange(start, min(start + _BLOCK, len(dataset)))
        if choice.seed is not None:
            indices = shuffled(indices, len(dataset), key("calibration", choice.seed))
        if choice.full_rows:
            first = view.store.read(view.rows(indices), Fields()).sequences[:1]
            if not first:
                raise UsageError(f"full_rows counts tokens, and {view.store.path} has none.")
            indices = indices[first[0].lengths >= (width or (view.store.width or [0])[0])]
        yield from indices.tolist()


def _cut(sample: Batch, width: int, collator: Collator) -> Batch:
    cut = dict(sample)
    for name, values in sample.items():
        follows_tokens = collator.kinds.get(name, "token") == "token"
        if follows_tokens and isinstance(values, torch.Tensor) and values.ndim:
            cut[name] = values[:width]
    return cut
