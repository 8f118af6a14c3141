"""The trace command."""

import json
from typing import Annotated, Any

import typer

from h5store.cli import inspection
from h5store.display.text import harmless, places
from h5store.inspection import tracing
from h5store.opening import detect, open_store
from h5store.source import Source
from h5store.storage.locations import folder_at


def trace(
    state: Annotated[
        str, typer.Argument(metavar="STATE", help="A loader state as JSON, or a checkpoint folder.")
    ],
    stores: Annotated[list[str], typer.Argument(metavar="DIR...", help="The stores of the run.")],
    step: Annotated[int, typer.Option(help="The global batch, from 0.")],
    accumulation: Annotated[
        int | None, typer.Option(help="Count optimizer steps of this many batches.")
    ] = None,
    world_size: Annotated[int | None, typer.Option(help="Say which rank got each sample.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Print whole texts.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")] = False,
    seq_len: Annotated[
        int | None, typer.Option(help="The row length of a Model Zoo corpus.")
    ] = None,
    features: inspection.Features = None,
    tokenizer: inspection.Tokenizer = None,
) -> None:
    """Say which samples were in a step, with their source lines and text."""
    opened = [_opened(folder, seq_len, features, tokenizer) for folder in stores]
    samples = tracing.trace(state, opened, step, accumulation=accumulation, world_size=world_size)
    if as_json:
        print(json.dumps(samples, indent=2))
        return
    for sample in samples:
        names = ("step", "epoch", "rank", "position", "source")
        parts = [f"{name} {sample[name]}" for name in names if sample[name] is not None]
        where = (
            f"{sample['store']}, row {sample['row']}"
            if sample["store"]
            else f"index {sample['index']}"
        )
        print(harmless(f"{', '.join(parts)}: {where}{' (skipped)' * sample['skipped']}"))
        for place in places(sample["origins"]):
            print(harmless(f"  {place}"))
        for name, value in sample.get("columns", {}).items():
            print(harmless(f"  {name}: {value}"))
        text = sample["text"]
        if text:
            text = text if full or len(text) <= 200 else f"{text[:200]}…"
            print(harmless("  | " + text.replace("\n", "\n  | " if full else "\\n")))


def _opened(
    folder: str, seq_len: int | None, features: str | None, tokenizer: str | None
) -> Source:
    """The state knows how a store was cut or packed, so a format gets only what its files lack."""
    options = {"seq_len": seq_len, "features": inspection.names(features), "tokenizer": tokenizer}
    taken: dict[str, Any] = {name: options[name] for name in detect(folder_at(folder))[0].takes}
    return open_store(folder, **taken)
