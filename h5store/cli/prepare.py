"""The prepare command. Its flags are made from the fields of `Settings`."""

import importlib
import importlib.util
import inspect
import os
import sys
import typing
import warnings
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from h5store.cli import Overwrite, Part, Scheduler
from h5store.errors import UsageError
from h5store.inspection.description import describe
from h5store.preprocess import Settings, prepare
from h5store.preprocess.api import SummaryWarning
from h5store.preprocess.inputs.input import ReadOptions
from h5store.preprocess.records.record_fn import RecordFn
from h5store.preprocess.run.executors import collect_seldom

_INPUTS = "Files, folders, globs, URLs, data sets or stores."
# Of any other flag that is given twice, the last one counts.
_REPEATABLE = (
    *("include", "keep_columns", "where", "decontaminate"),
    *("ignore_keys", "key_meanings", "template_variables"),
)


def command(
    inputs: Annotated[list[str] | None, typer.Argument(metavar="INPUT...", help=_INPUTS)] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Where the store goes.")] = None,
    *,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="A YAML file of settings. Flags win.")
    ] = None,
    overwrite: Overwrite = False,
    reuse: Annotated[
        str | None, typer.Option(metavar="DIR", help="Copy unchanged files from an earlier store.")
    ] = None,
    record_fn: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="A function that reshapes records.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the tokenizer run its own code.")
    ] = False,
    scheduler: Scheduler = None,
    part: Part = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the first samples, and write nothing.")
    ] = False,
    progress: Annotated[bool, typer.Option(help="Show a progress bar on a terminal.")] = True,
    **settings: Any,
) -> None:
    """Tokenize files or data sets into a store, or make one store of others."""
    collect_seldom(runs_user_code=bool(record_fn or trust_remote_code))
    function = _function(record_fn) if record_fn else None
    if not (function or trust_remote_code or scheduler):
        # transformers imports torch if it can, which takes longer than most jobs.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    warnings.simplefilter("ignore", SummaryWarning)  # the summary has them
    made = prepare(
        inputs or None,
        out,
        config=config,
        record_fn=function,
        overwrite=overwrite,
        reuse=reuse,
        progress=progress,
        scheduler=scheduler,
        part=part,
        dry_run=dry_run,
        trust_remote_code=trust_remote_code,
        **{name: _joined(name, value) for name, value in settings.items() if value is not None},
    )
    if made is not None:
        stores = made.values() if isinstance(made, dict) else [made]
        print("\n\n".join(describe(store.info()) for store in stores))


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Return a setting as a flag that takes any text, since pydantic checks the values."""
    types = [field.annotation, *typing.get_args(field.annotation)]
    choices = [typing.get_args(one) for one in types if typing.get_origin(one) is typing.Literal]
    kind: Any = str
    metavar: str | None = "TEXT"
    if bool in types:
        kind, metavar = bool, None
    elif choices:
        metavar = "|".join(choices[0])
    elif int in types:
        metavar = "N"
    elif name in _REPEATABLE:
        kind = list[str]
    annotation = Annotated[kind | None, typer.Option(help=field.description, metavar=metavar)]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=None, annotation=annotation)


def _joined(name: str, value: Any) -> Any:
    """Return all that a repeatable flag was given, as one text."""
    if name == "where" and len(value) > 1:
        return " and ".join(f"({condition})" for condition in value)
    return ",".join(value) if name in _REPEATABLE else value


def _add_settings_as_flags() -> None:
    """Put a parameter for each setting in the signature that typer reads."""
    fields = Settings.model_fields
    names = sorted(fields, key=lambda name: name in ReadOptions.model_fields)
    inputs, out, *others, _ = inspect.signature(command).parameters.values()
    parameters = [inputs, out, *(_flag(name, fields[name]) for name in names), *others]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


_add_settings_as_flags()


def _function(named: str) -> RecordFn:
    where, _, name = named.rpartition(":")
    if not where:
        raise UsageError(f"--record-fn is FILE.py:NAME or MODULE:NAME, not {named!r}.")
    sys.path.append(os.path.dirname(os.path.abspath(where)))
    try:
        spec = importlib.util.spec_from_file_location("record_fn", where)
        if spec and spec.loader:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(where)
        return typing.cast(RecordFn, getattr(module, name))
    except Exception as error:
        raise UsageError(f"Cannot load --record-fn {named}: {error!r}.") from None
