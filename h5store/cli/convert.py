"""The commands that convert from and to other programs' files: import and export."""

import os
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any

import typer

from h5store.cli import Overwrite, Part, Scheduler
from h5store.cli.inspection import Features, Folders, SeqLen, Tokenizer, names
from h5store.display.text import counted, harmless
from h5store.errors import UsageError
from h5store.inspection.description import describe
from h5store.interop.modelzoo.folders import holds_shards
from h5store.interop.token_files.exporting import export_tokens
from h5store.interop.token_files.finding import SUFFIXES, token_files
from h5store.modelzoo import export_store, import_store
from h5store.storage.folder import Folder
from h5store.urls import is_url

_PATHS = "Token files, folders of them, or Model Zoo folders."
Format = StrEnum("Format", ["modelzoo", "megatron", "bin"])
Out = Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")]


def import_(
    folders: Annotated[list[str], typer.Argument(metavar="PATH...", help=_PATHS)],
    out: Out,
    seq_len: SeqLen = None,
    features: Features = None,
    overwrite: Overwrite = False,
    tokenizer: Annotated[
        str | None, typer.Option(help="Check the ids against this one, and keep it in the store.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="The ids' type, such as uint16, where no file says it.")
    ] = None,
    eos_id: Annotated[
        int | None,
        typer.Option(help="The id between documents, if there is no index; -1 for none."),
    ] = None,
    compress: Annotated[bool, typer.Option("--compress", help="Compress the tokens.")] = False,
    workers: Annotated[int | None, typer.Option(help="Processes. Default: all cores.")] = None,
    scheduler: Scheduler = None,
    part: Part = None,
) -> None:
    """Convert Megatron's, datatrove's or flat token files, or Model Zoo shards, to a store."""
    for_tokens = _given(
        tokenizer=tokenizer,
        dtype=dtype,
        eos_id=eos_id,
        compress=compress,
        workers=workers,
        scheduler=scheduler,
        part=part,
    )
    # Where a path holds nothing, the flags tell which error is of use.
    are_meant = for_tokens and not any(map(_names_shards, folders))
    if any(map(_names_token_files, folders)) or are_meant:
        from h5store.preprocess import import_tokens

        _refuse(_given(features=features), "Model Zoo shards")
        options = for_tokens | _given(seq_len=seq_len)
        store = import_tokens(folders, out, overwrite=overwrite, **options)
    else:
        _refuse(for_tokens, "token files")
        named = names(features)
        store = import_store(folders, out, seq_len=seq_len, features=named, overwrite=overwrite)
    if store is not None:
        print(describe(store.info()))


def export(
    folders: Folders,
    out: Out,
    to: Annotated[Format, typer.Option(help="The format to write.")] = Format.modelzoo,
    seq_len: SeqLen = None,
    overwrite: Overwrite = False,
    tokenizer: Tokenizer = None,
    drop_loss_mask: Annotated[
        bool, typer.Option("--drop-loss-mask", help="Write token files of a store that has one.")
    ] = False,
) -> None:
    """Write a store as Model Zoo shards, as Megatron's files, or as one flat file of ids."""
    if to is Format.modelzoo:
        _refuse(_given(drop_loss_mask=drop_loss_mask), "--to megatron and --to bin")
        store = export_store(
            folders, out, seq_len=seq_len, tokenizer=tokenizer, overwrite=overwrite
        )
        print(describe(store.info()))
        return
    _refuse(_given(seq_len=seq_len, tokenizer=tokenizer), "--to modelzoo")
    wrote = export_tokens(folders, out, str(to), drop_loss_mask=drop_loss_mask, overwrite=overwrite)
    counts = f"{counted(wrote['documents'], 'document')}, {counted(wrote['tokens'], 'token')}"
    print(harmless(f"Wrote {wrote['path']}: {counts} as {wrote['dtype']}."))


def _names_shards(path: str) -> bool:
    return not is_url(path) and holds_shards(Folder(path))


def _names_token_files(path: str) -> bool:
    if is_url(path):
        return os.path.splitext(path)[1] in SUFFIXES
    return not path.endswith(".h5") and not _names_shards(path) and bool(token_files(path))


def _given(**options: Any) -> dict[str, Any]:
    return {
        name: value for name, value in options.items() if value is not None and value is not False
    }


def _refuse(options: Mapping[str, object], meant_for: str) -> None:
    if options:
        flag = next(iter(options)).replace("_", "-")
        raise UsageError(f"--{flag} is for {meant_for}. Leave it out.")
