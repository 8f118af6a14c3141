"""The `h5store` command. Each subcommand is a thin call into the Python API."""

import importlib
import logging
import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from h5store.display.text import harmless
from h5store.errors import Error, UsageError

__all__ = ["main"]

# Each command's module in this package, its function there, and its line in `h5store --help`.
_COMMANDS = {
    "prepare": ("prepare", "command", "Tokenize files or data sets into a store."),
    "info": ("inspection", "info", "Say what a store holds and how it was made."),
    "show": ("inspection", "show", "Print one sample as text, with its targets marked."),
    "verify": ("inspection", "verify", "Read a whole store, and name each damaged file."),
    "report": ("inspection", "report", "Write an HTML page with counts, charts and samples."),
    "plan": ("plan", "command", "Say what a run's file will read, before the run starts."),
    "trace": ("inspection", "trace", "Say which samples were in a training step."),
    "import": ("convert", "import_", "Convert another program's files to a store."),
    "export": ("convert", "export", "Write a store in another program's format."),
    "demo": ("demo", "run", "Prepare, train, kill the training, resume it, and compare."),
}
AsJson = Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on a Dask cluster.")]
Part = Annotated[str | None, typer.Option(metavar="I/N", help="A share of a job array, from 0/N.")]
_PLAIN: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}


class _LazyGroup(TyperGroup):
    """Imports only the command that is run. Together they take about a second to import."""

    def invoke(self, ctx: Any) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            goes_on = ctx.invoked_subcommand in ("prepare", "import")
            advice = " Run the same command again to finish." if goes_on else ""
            print(f"Stopped.{advice}", file=sys.stderr)
            raise

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, listed, rest = super().resolve_command(ctx, args)
        if name not in _COMMANDS:
            return name, listed, rest
        module_name, function_name, _ = _COMMANDS[name]
        function = getattr(importlib.import_module(f"h5store.cli.{module_name}"), function_name)
        app = typer.Typer(**_PLAIN)
        # The index of `show` may be negative, and then looks like an option.
        app.command(name, context_settings={"ignore_unknown_options": name == "show"})(function)
        return name, typer.main.get_command(app), rest


_app = typer.Typer(
    cls=_LazyGroup,
    help="Tokenize once into HDF5 shards, train from them, and resume at the exact sample.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    **_PLAIN,
)
for _name, (_, _, _summary) in _COMMANDS.items():
    _app.command(_name, help=_summary)(lambda: None)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(harmless(record.getMessage()), file=sys.stderr)


def main() -> None:
    """Exit with 0 when done, 1 for bad data or a failed check, and 2 for bad usage."""
    log = logging.getLogger("h5store")
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO)
    warnings.formatwarning = lambda message, *_, **__: harmless(f"warning: {message}\n")
    if hasattr(sys.stdout, "reconfigure"):  # a terminal that is not UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        _app(prog_name="h5store")
    except (Error, OSError) as error:
        print(harmless(f"error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
