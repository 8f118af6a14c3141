"""The command that shows a run's file before the run starts."""

import json
import os
from typing import Annotated

import typer

from h5store.cli import AsJson
from h5store.core.schema import Json
from h5store.display.html import render
from h5store.display.text import aligned, harmless
from h5store.errors import UsageError
from h5store.loading.config import RunConfig
from h5store.loading.forecast import forecast
from h5store.numpy import Loader
from h5store.storage.folder import replace_file

Table = list[list[str]]  # its first row is the head


def command(
    file: Annotated[str | None, typer.Argument(metavar="FILE", help="A run, as YAML.")] = None,
    as_json: AsJson = False,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write a page with plots.")
    ] = None,
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the JSON schema of such files, for editors.")
    ] = False,
) -> None:
    """Say what a run will read: each stage's steps, and each source's tokens, passes and cuts."""
    if schema:
        print(json.dumps(RunConfig.model_json_schema(), indent=1))
        return
    if file is None:
        raise UsageError("Name the run's file, as in `h5store plan run.yaml`.")
    if html and os.path.exists(html) and os.path.samefile(html, file):
        raise UsageError(f"The page would replace {file}. Give --html another name.")
    loader = Loader.from_config(file, rank=0, world_size=1)
    plan = forecast(loader.batch_sampler)
    for name, source in plan["sources"].items():
        source["held_out_documents"] = len(loader.held_out.get(name, ()))
    about = "" if plan["exact"] else "about "
    total = (
        f"{plan['steps']:,} steps, {plan['samples']:,} samples, {about}{plan['tokens']:,} tokens"
    )
    tables = {"Stages": _stages(plan), "Each stage's sources": _mixes(plan)}
    tables["Sources"] = _sources(plan)
    if html:
        page = render("plan.html", file=file, plan=plan, total=total, tables=tables)
        with replace_file(html) as out:
            out.write(page.encode())
    if as_json:
        print(json.dumps(plan, indent=2))
    else:
        texts = ["\n".join(aligned(table, str.rjust)) for table in tables.values()]
        print(harmless("\n\n".join([f"{file}: {total}", *texts])))


def _stages(plan: Json) -> Table:
    table = [["Stage", "First step", "Steps", "Batch", "Length", "Packing", "Tokens"]]
    keys = "first_step", "steps", "global_batch_size", "seq_len", "packing", "tokens"
    return table + [_cells(n, *map(stage.get, keys)) for n, stage in enumerate(plan["stages"])]


def _mixes(plan: Json) -> Table:
    table = [["Stage", "Source", "Samples", "Tokens", "Share", "Passes", "Padding"]]
    for number, stage in enumerate(plan["stages"]):
        for name, source in stage["sources"].items():
            table.append(_cells(number, name, *_taken(source, stage["tokens"])))
    return table


def _sources(plan: Json) -> Table:
    table = [["Source", "Samples", "Tokens", "Share", "Passes", "Padding"]]
    table[0] += ["Dropped", "Truncated", "Tokens cut", "Held out"]
    keys = "dropped_documents", "truncated_documents", "cut_tokens", "held_out_documents"
    for name, source in plan["sources"].items():
        table.append(_cells(name, *_taken(source, plan["tokens"]), *map(source.get, keys)))
    return table


def _taken(source: Json, all_tokens: int) -> list[int | str]:
    tokens, padding = source["tokens"], source["padding"]
    share, padded = tokens / max(all_tokens, 1), padding / max(tokens + padding, 1)
    return [source["samples"], tokens, f"{share:.1%}", f"{source['passes']:.3f}", f"{padded:.1%}"]


def _cells(*values: int | str | None) -> list[str]:
    return [f"{value:,}" if isinstance(value, int) else value or "-" for value in values]
