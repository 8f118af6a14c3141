"""The commands that look at a store: info, verify, show, report and trace."""

import json
import os
import sys
from collections.abc import Collection
from functools import partial
from typing import Annotated, Any

import typer

from h5store import kernel
from h5store.cli import AsJson
from h5store.display.sample import Decode, ShownSample
from h5store.display.text import harmless, places
from h5store.inspection import tracing
from h5store.inspection.description import describe, info_with_lengths
from h5store.interop.modelzoo.features import NoLengthError
from h5store.opening import detect, open_store
from h5store.source import Source
from h5store.storage.locations import folder_at
from h5store.tokenizer import NamedTokenizer

_RUN_FILES = (".yaml", ".yml")
Folders = Annotated[list[str], typer.Argument(metavar="DIR...", help="Read as one store.")]
SeqLen = Annotated[
    int | None,
    typer.Option(help="Pack documents, or cut a concat store or a corpus, to this length."),
]
Features = Annotated[
    str | None, typer.Option(help="Model Zoo features, where data_params.json is missing: a,b,c.")
]
Tokenizer = Annotated[
    str | None, typer.Option(help="The tokenizer of files that hold none, such as Megatron's.")
]


def names(features: str | None) -> list[str] | None:
    return [name.strip() for name in features.split(",")] if features else None


def _opened(
    folders: list[str], seq_len: int | None, features: str | None, tokenizer: str | None
) -> tuple[Source, Decode | None]:
    """Return a store, and what decodes in place of its own tokenizer."""
    decode = NamedTokenizer(tokenizer).decode if tokenizer else None
    if tokenizer and not any("tokenizer" in _takes(folder) for folder in folders):
        tokenizer = None
    store = open_store(folders, seq_len=seq_len, features=names(features), tokenizer=tokenizer)
    return store, decode


def _takes(folder: str) -> Collection[str]:
    """Return the options that say what the files of this folder's format lack."""
    return detect(folder_at(folder))[0].takes


def _whole(
    folders: list[str], seq_len: int | None, features: str | None, tokenizer: str | None
) -> Source:
    """Open a store for a command that does not mind how a corpus is cut."""
    whole = partial(open_store, folders, features=names(features), tokenizer=tokenizer)
    try:
        return whole(seq_len=seq_len)
    except NoLengthError:
        print("note: without --seq-len, a corpus is cut into rows of 1 token", file=sys.stderr)
        return whole(seq_len=1)


def info(
    folders: Folders,
    as_json: AsJson = False,
    seq_len: SeqLen = None,
    features: Features = None,
    tokenizer: Tokenizer = None,
) -> None:
    """Say what a store holds and how it was made."""
    facts = info_with_lengths(_whole(folders, seq_len, features, tokenizer))
    facts["loading"] = kernel.PATH
    print(json.dumps(facts, indent=2) if as_json else describe(facts))


def verify(
    folders: Folders, seq_len: SeqLen = None, features: Features = None, tokenizer: Tokenizer = None
) -> None:
    """Read every byte of a store, and name each damaged file."""
    store = _whole(folders, seq_len, features, tokenizer)
    store.verify()
    print(harmless(f"{store.path} is whole: {len(store):,} {store.schema.unit} checked."))
    if any(part.info().get("checksums") is False for part in store.leaves):
        print("These files have no checksums, so an id that changed into another is not seen.")


def show(
    folders: Folders,
    index: Annotated[int, typer.Argument(metavar="INDEX", help="The row or document, from 0.")],
    color: Annotated[bool | None, typer.Option(help="Default: on a terminal.")] = None,
    seq_len: SeqLen = None,
    features: Features = None,
    tokenizer: Tokenizer = None,
) -> None:
    """Print one sample as text, with its targets, padding and document starts marked."""
    store, decode = _opened(folders, seq_len, features, tokenizer)
    if color is None:
        color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(ShownSample(store, index, decode).text(color))


def report(
    folders: Folders,
    out: Annotated[str, typer.Option(metavar="FILE", help="The page to write.")] = "report.html",
    rows: Annotated[int, typer.Option(help="How many sample rows to show.")] = 12,
    image_dir: Annotated[
        str | None, typer.Option(help="Where to find images that are kept as paths.")
    ] = None,
    tokenizer: Tokenizer = None,
    seq_len: SeqLen = None,
    features: Features = None,
) -> None:
    """Write one HTML page with counts, charts, what was dropped, and sample rows."""
    from h5store.inspection.report import write_report  # which is slow to import

    store, decode = _opened(folders, seq_len, features, tokenizer)
    write_report(store, out, rows=rows, image_dir=image_dir, decode=decode)
    print(harmless(f"Wrote {out}."))


def trace(
    state: Annotated[
        str, typer.Argument(metavar="STATE", help="A loader state as JSON, or a checkpoint folder.")
    ],
    stores: Annotated[
        list[str], typer.Argument(metavar="DIR...", help="The stores of the run, or its YAML file.")
    ],
    step: Annotated[int, typer.Option(help="The global batch, from 0.")],
    accumulation: Annotated[
        int | None, typer.Option(help="Count optimizer steps of this many batches.")
    ] = None,
    world_size: Annotated[int | None, typer.Option(help="Say which rank got each sample.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Print whole texts.")] = False,
    as_json: AsJson = False,
    seq_len: Annotated[
        int | None, typer.Option(help="The row length of a Model Zoo corpus.")
    ] = None,
    features: Features = None,
    tokenizer: Tokenizer = None,
) -> None:
    """Say which samples were in a step, with their source lines and text."""
    # The state knows how a store was cut or packed, so a format gets only what its files lack.
    given: dict[str, Any] = {
        "seq_len": seq_len,
        "features": names(features),
        "tokenizer": tokenizer,
    }
    counting = {"accumulation": accumulation, "world_size": world_size}
    if state.endswith(_RUN_FILES):  # named before its state
        state, stores = stores[0], [state, *stores[1:]]
    if len(stores) == 1 and stores[0].endswith(_RUN_FILES):
        from h5store.numpy import Loader  # which the other commands do without

        loader = Loader.from_config(stores[0], rank=0, world_size=1)
        loader.load_state_dict(tracing.read_state(state))
        unranked: dict[str, Any] = {} if world_size else {"rank": None}
        samples = [sample | unranked for sample in loader.trace(step, **counting)]
    else:
        opened = [open_store(path, **{key: given[key] for key in _takes(path)}) for path in stores]
        samples = tracing.trace(state, opened, step, **counting)
    if as_json:
        print(json.dumps(samples, indent=2))
        return
    for sample in samples:
        facts = ("step", "epoch", "rank", "position", "source")
        parts = [f"{name} {sample[name]}" for name in facts if sample[name] is not None]
        where = f"index {sample['index']}"
        if sample["store"]:
            where = f"{sample['store']}, row {sample['row']}"
        print(harmless(f"{', '.join(parts)}: {where}{' (skipped)' * sample['skipped']}"))
        for place in places(sample["origins"]):
            print(harmless(f"  {place}"))
        for name, value in sample.get("columns", {}).items():
            print(harmless(f"  {name}: {value}"))
        text = sample["text"]
        if text:
            text = text if full or len(text) <= 200 else f"{text[:200]}…"
            print(harmless("  | " + text.replace("\n", "\n  | " if full else "\\n")))
