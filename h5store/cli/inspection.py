"""The commands that look at a store: info, show and verify."""

import json
import os
import sys
from functools import partial
from typing import Annotated

import typer

from h5store import kernel
from h5store.display.sample import Decode, show_sample
from h5store.display.text import harmless
from h5store.inspection.description import describe, info_with_lengths
from h5store.interop.modelzoo.features import NoLengthError
from h5store.opening import detect, open_store
from h5store.source import Source
from h5store.storage.locations import folder_at
from h5store.tokenizer import NamedTokenizer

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


def opened(
    folders: list[str], seq_len: int | None, features: str | None, tokenizer: str | None
) -> Source:
    formats = (detect(folder_at(folder))[0] for folder in folders)
    if tokenizer and not any("tokenizer" in file_format.takes for file_format in formats):
        tokenizer = None  # it may still decode
    return open_store(folders, seq_len=seq_len, features=names(features), tokenizer=tokenizer)


def decoder(tokenizer: str | None) -> Decode | None:
    """Return what decodes in place of the store's own tokenizer."""
    return NamedTokenizer(tokenizer).decode if tokenizer else None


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
    as_json: Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")] = False,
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
    store = opened(folders, seq_len, features, tokenizer)
    if color is None:
        color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(show_sample(store, index, decoder(tokenizer)).text(color))
