"""The loaders that can start from raw text. No other module here imports `preprocess`."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, cast

from h5store.errors import Error, UsageError
from h5store.format import manifest
from h5store.loaders import calibration
from h5store.loaders.backend import TORCH
from h5store.loaders.calibration import DEFAULT_SEQ_LEN, CalibrationLoader, Choice, Options
from h5store.loaders.dataset import HDF5Dataset, Mixture
from h5store.loaders.device import Device
from h5store.loaders.loader import RestartableDataLoader
from h5store.loaders.models.vocabulary import check_tokenizer
from h5store.loading.spec import Batched, check_backend, size_of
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

_NOT_FOR_CALIBRATION = {"limit", "packing", "overlong", "on_error", "splits", "compact", "workers"}
_NOT_FOR_CALIBRATION |= {"keep_columns", "compress", "where"}
_FLAGS_AS_KEYWORDS = "(text_loader takes each flag as a keyword, as in seq_len=.)"
_SPLITS = ("calibration", "train")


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
    choice = Choice(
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
    dataset: Batched, tokenizer: object, choice: Choice, options: Options
) -> CalibrationLoader:
    check_backend(dataset, TORCH)
    if tokenizer is not None:
        _check_tokenizer(dataset, tokenizer)
    if choice.seq_len is not None:
        choice = choice._replace(seq_len=integer("seq_len", choice.seq_len, 1))
    if isinstance(dataset, Mixture):
        return calibration.of_mixture(dataset, choice, options)
    assert isinstance(dataset, HDF5Dataset)
    return calibration.of_dataset(dataset, choice, options)


def _from_records(
    source: object, tokenizer: object, choice: Choice, given: dict[str, object], options: Options
) -> CalibrationLoader:
    seq_len = DEFAULT_SEQ_LEN if choice.seq_len is None else choice.seq_len
    settings, loaded = _settings(tokenizer, given | {"seq_len": seq_len})
    settings = _Calibrating.model_validate(settings.model_dump())
    records = _as_records(source, settings.text_column or "text")
    is_empty = isinstance(records, list) and not records
    inputs = [] if is_empty else find_inputs(records, settings)
    if not inputs or not choice.num_samples:
        return calibration.empty(options)
    chosen = choose(inputs, settings, loaded, choice.num_samples, choice.seed, choice.full_rows)
    return calibration.of_rows(chosen.rows, chosen.texts, chosen.schema, options)


class _Calibrating(Settings):
    default_splits = _SPLITS


def _settings(tokenizer: object, values: Mapping[str, object]) -> tuple[Settings, Loaded]:
    settings, loaded, _ = settings_and_loaded({**values, "tokenizer": tokenizer or ""})
    return settings, loaded


def _take_settings(options: Options) -> dict[str, object]:
    """Remove the fields of `Settings` from a loader's keywords, and return them."""
    return {name: options.pop(name) for name in list(options) if name in Settings.model_fields}


def _check_tokenizer(dataset: Batched, tokenizer: object) -> None:
    settings, loaded = _settings(tokenizer, {"seq_len": DEFAULT_SEQ_LEN})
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
