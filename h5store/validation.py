"""Check arguments and settings, and say in one line what is wrong with them."""

import difflib
import operator
import os
import reprlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from h5store.errors import Error, OutOfRangeError, UsageError
from h5store.urls import redact

_MOST_PROBLEMS = 10
_brief = reprlib.Repr()  # a few lines of YAML can hold billions of aliases
_brief.maxlevel, _brief.maxstring = 3, 1000


def integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be a whole number, not {value!r}.") from None
    if least is not None and number < least:
        raise UsageError(f"{name} must be at least {least}, not {number}.")
    if most is not None and number > most:
        raise UsageError(f"{name} must be at most {most:,}, not {number:,}.")
    return number


def checked_index(index: Any, size: int) -> int:
    """Return an index that may count from the end as one that counts from the start."""
    number = integer("An index", index)
    if not -size <= number < size:
        raise OutOfRangeError(f"Index {number} is out of range for {size:,} samples.")
    return number % size


def suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def explain(error: ValidationError, known: Iterable[str] = ()) -> str:
    problems = []
    for problem in error.errors()[:_MOST_PROBLEMS]:
        name = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            problems.append(f"unknown key {name}{suggest(str(problem['loc'][-1]), known)}")
        elif problem["type"] == "missing":
            problems.append(f"{name} is missing")
        elif name:
            value = redact(_brief.repr(problem["input"]))
            problems.append(f"{name}={value:.80}: {message[0].lower()}{message[1:]}")
        else:
            problems.append(message)
    return "; ".join(problems)


def read_yaml(
    path: str | os.PathLike[str],
    error: type[Error] = UsageError,
    visit: Callable[[Any], None] = lambda root: None,
) -> dict[Any, Any]:
    """Read a YAML mapping of plain data. Tags that would build Python objects are refused.

    `visit` gets the file's tree of nodes before they become values.
    """
    import yaml

    try:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(Path(path).read_bytes())
        root = loader.get_single_node()
        visit(root)
        values = root and loader.construct_document(root)
    except OSError as cause:
        raise error(f"{path}: {cause.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as cause:
        problem = " ".join(str(cause).split()).replace(' in "<byte string>",', " at")
        problem = problem.replace(
            "cannot start any token", "cannot start any token, such as a tab,"
        )
        raise error(f"{path} is not plain YAML: {problem}") from None
    if not isinstance(values, dict):
        raise error(f"{path} must hold lines of the form `key: value`.")
    return values
