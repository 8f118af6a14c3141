"""`prepare` and `import_tokens`: the whole job, from naming the inputs to opening the store."""

import contextlib
import logging
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from numpy.typing import DTypeLike

from h5store.errors import Error, StoreError, UsageError
from h5store.format import manifest
from h5store.interop.token_files.finding import open_token_files
from h5store.preprocess.documents.from_records import bytes_to_read, recognise_inputs, record_files
from h5store.preprocess.documents.from_stores import find_stores, stored_documents
from h5store.preprocess.documents.reuse import Reuse, UnreadableStoreError
from h5store.preprocess.documents.source import DocumentSource
from h5store.preprocess.dry_run import preview
from h5store.preprocess.inputs.finding import find_inputs
from h5store.preprocess.inputs.reading import read_once
from h5store.preprocess.records.record_fn import RecordFn, RecordInputs
from h5store.preprocess.run.build import build
from h5store.preprocess.run.executors import Pool, dask_executor
from h5store.preprocess.run.receipts import Run
from h5store.preprocess.run.scheduler import Part
from h5store.preprocess.settings import Settings, flag, settings_from
from h5store.preprocess.tokenize import tokenizer as tokenizers
from h5store.preprocess.tokenize.tokenizer import Loaded
from h5store.shards.opening import open_hdf5
from h5store.source import Source
from h5store.storage.folder import Folder, Location
from h5store.storage.locations import folder_at
from h5store.tokenizer import NamedTokenizer
from h5store.urls import is_url, scrubbing
from h5store.validation import read_yaml

_log = logging.getLogger("h5store")
_NOT_IN_FILES = {
    "record_fn",
    "trust_remote_code",
    "overwrite",
    "reuse",
    "scheduler",
    "part",
    "dry_run",
}


class SummaryWarning(UserWarning):
    """One of the warnings in a store's summary."""


def prepare(
    inputs: object = None,
    out: Location | None = None,
    *,
    config: Location | Mapping[str, object] | Settings | None = None,
    record_fn: RecordFn | None = None,
    overwrite: bool = False,
    reuse: Location | None = None,
    progress: bool = True,
    executor: Executor | None = None,
    scheduler: str | None = None,
    part: str | tuple[int, int] | None = None,
    storage_options: Mapping[str, object] | None = None,
    trust_remote_code: bool = False,
    dry_run: bool = False,
    **settings: object,
) -> Any:
    """Tokenize `inputs` into a store at `out`, and return it. With `splits`, return one by name.

    The store holds whole documents, or with `seq_len` rows of that length. `inputs` is paths,
    globs, URLs, a Hugging Face data set, an iterable of dicts, or stores, which are not tokenized
    again. The other keywords are the fields of `Settings`, which override those of a YAML file
    given as `config`; `tokenizer` and `processor` may also be loaded ones. `record_fn` turns each
    record into another, a list of them, or None. Tasks run on this machine, on `executor`, or on
    a Dask `scheduler`. With `part="I/N"`, this call does one share of the tasks, and returns None
    if others are unfinished. `dry_run` prints the first samples, writes nothing and returns None.

    A rerun does only the unfinished tasks. A store of other inputs or settings is refused unless
    `overwrite`, and then stays whole until the new one is. The documents of files that are
    unchanged since the store at `reuse`, or the one that is overwritten, are copied from it.
    """
    values = _configured(config)
    configured_inputs, configured_out = values.pop("inputs", None), values.pop("out", None)
    inputs = configured_inputs if inputs is None else inputs
    out = configured_out if out is None else out
    if inputs is None or not (out or dry_run):
        raise UsageError("Name the inputs, and the folder for the store with --out.")
    checked, loaded, processor = settings_and_loaded(values | settings)
    share = _part(part)
    if executor and scheduler:
        raise UsageError("Give an executor or a scheduler, not both.")
    options = dict(storage_options or {})
    named = list(inputs) if isinstance(inputs, list | tuple | set) else [inputs]
    named += [out, scheduler, reuse, *(checked.decontaminate or ())]
    addresses = [name for name in named if isinstance(name, str)]
    with scrubbing(addresses, options), contextlib.ExitStack() as stack:
        folder = folder_at(out or os.devnull, options)
        stores = find_stores(inputs, checked.tokenizer, options)
        if scheduler and not dry_run:
            executor = stack.enter_context(dask_executor(scheduler))
        pool = stack.enter_context(contextlib.closing(Pool(checked.workers, record_fn, executor)))
        source: DocumentSource
        if stores:
            _check_store_inputs(stores, folder, checked, record_fn)
            source = stored_documents(checked, stores, options)
        else:
            _check_record_inputs(checked)
            listed = find_inputs(inputs, checked, exclude=folder.root, storage_options=options)
            records = RecordInputs.of(listed, record_fn)
            columns = recognise_inputs(checked, records)
            if loaded is None:
                # Remote code adds to sys.path as it loads, and processes copy that as they start.
                starts_early = not (executor or dry_run or trust_remote_code)
                if starts_early and (overwrite or not _holds_a_store(folder, checked)):
                    pool.expect(bytes_to_read(listed) // share.of, columns.is_plain_text)
                loaded = tokenizers.load(checked.tokenizer, trust_remote_code)
            source = record_files(checked, records, columns, loaded, processor)
        if dry_run:
            print(preview(source))
            return None
        if share.of > 1 and read_once(source.inputs):
            raise UsageError("With part=, the inputs are read twice. Pass a list, not a generator.")
        earlier = Reuse(source, folder_at(reuse, options)) if reuse else None
        stack.enter_context(folder.locked(shared=share.of > 1))
        if overwrite and not reuse and not read_once(source.inputs):
            with contextlib.suppress(Error):
                earlier = Reuse(source, folder)
        try:
            manifests = build(Run(source, folder, overwrite, progress, earlier), share, pool)
        except UnreadableStoreError:
            if reuse:
                raise
            _log.info("%s is damaged, so all is tokenized again.", folder.shown)
            pool = Pool(checked.workers, record_fn, executor)
            manifests = build(Run(source, folder, overwrite, progress), share, pool)
    if not manifests:
        _log.info("Part %d of %d is done. The last part to end finishes the store.", *share)
        return None
    made = {name: open_hdf5(folder / name, manifests[name]) for name in source.splits}
    for store in made.values():
        for warning in store.manifest.summary.get("warnings", ()):
            warnings.warn(f"{store.path}: {warning}", SummaryWarning, stacklevel=2)
    return made if checked.splits else made[""]


def settings_and_loaded(values: Mapping[str, object]) -> tuple[Settings, Loaded, object]:
    """Check the settings. Return a loaded tokenizer and processor too, whose names they hold."""
    values = dict(values)
    tokenizer: Any = values.get("tokenizer")
    processor: Any = values.get("processor")
    if _is_processor(processor):
        values["processor"] = _name_of(processor.tokenizer)
        tokenizer = tokenizer or processor
    if _is_processor(tokenizer):
        processor, tokenizer = processor or tokenizer, tokenizer.tokenizer
    loaded = None
    if hasattr(tokenizer, "get_vocab"):
        values["tokenizer"], loaded = _name_of(tokenizer), tokenizer
    return settings_from(values), loaded, processor if _is_processor(processor) else None


def _is_processor(value: object) -> bool:
    return hasattr(value, "tokenizer") and not hasattr(value, "get_vocab")


def _name_of(tokenizer: object) -> str:
    return getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__


def _check_record_inputs(settings: Settings) -> None:
    if not settings.tokenizer:
        raise UsageError(
            "Bad settings: tokenizer is missing. Only a store as the input needs none. See "
            "`h5store prepare --help`."
        )
    for name in ("where", "unique", "decontaminate"):
        if getattr(settings, name) not in (None, False):
            first = " with --keep-columns" * (name == "where")
            raise UsageError(
                f"{flag(name)} chooses among the documents of a store. Prepare these inputs{first} "
                f"first. Then pass that store here, or load it with dataset.{name}()."
            )


def _check_store_inputs(
    stores: Sequence[Source], out: Folder, settings: Settings, record_fn: RecordFn | None
) -> None:
    if record_fn:
        raise UsageError(
            f"--record-fn is for records, and {stores[0].path} is a store. To choose among its "
            "documents, pass --where."
        )
    written = {_place(out / split) for split in ["", *(settings.splits or ())]}
    for store in stores:
        if store.manifest and store.folder and _place(store.folder) in written:
            raise UsageError(f"{store.path} is an input and an output. Choose another --out.")


def _holds_a_store(out: Folder, settings: Settings) -> bool:
    try:
        return any(manifest.NAME in (out / split).sizes() for split in settings.splits or [""])
    except StoreError:  # it is reported when the folder is written to
        return False


def _place(folder: Folder) -> str:
    return folder.root.rstrip("/") if is_url(folder.shown) else os.path.realpath(folder.root)


def _configured(config: Location | Mapping[str, object] | Settings | None) -> dict[str, Any]:
    if isinstance(config, Settings):
        return config.model_dump(exclude_unset=True)
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    values = {str(name).replace("-", "_"): value for name, value in read_yaml(config).items()}
    name = min(values.keys() & _NOT_IN_FILES, default=None)
    if name:
        raise UsageError(f"{config}: {name} cannot be set in a file. Pass {flag(name)}.")
    return values


def _part(given: str | tuple[int, int] | None) -> Part:
    if given is None:
        return Part()
    text = given if isinstance(given, str) else "/".join(map(str, given))
    match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--part is I/N, with I from 0 to N-1 as in 0/4, not {text!r}.")
    return Part(int(match[1]), int(match[2]))


def import_tokens(
    paths: Location | Sequence[Location],
    out: Location,
    *,
    tokenizer: Location | None = None,
    dtype: DTypeLike | None = None,
    eos_id: int | None = None,
    **options: Any,
) -> Any:
    """Copy Megatron's, datatrove's or flat token files into a store at `out`, and return it.

    `paths` are files, folders or globs. A file with no header or index needs the `dtype` of its
    ids. A file with no index is cut at each `eos_id`, by default the tokenizer's; with -1, it is
    one document. Every id is checked against `tokenizer`, which the store then keeps. The other
    keywords are those that `prepare` takes for a store, such as `workers`, `part` and `compress`.
    """
    listed = paths if isinstance(paths, list | tuple) else [paths]
    given = [os.fspath(path) for path in listed if isinstance(path, str | os.PathLike)]
    if not given or len(given) < len(listed):
        raise UsageError(f"Token files are named by a path or a list of paths, not {paths!r:.60}.")
    named = None if tokenizer is None else NamedTokenizer(tokenizer)
    stores = open_token_files(given, named, dtype, eos_id)
    return prepare(stores, out, **options)
