"""The classes of a classification data set, and each label's number."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from h5store.errors import DataError, RecordError, UsageError
from h5store.preprocess.inputs.input import Input
from h5store.preprocess.keys import folded

_MOST = 100_000


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...] = ()
    numbered: tuple[str, ...] = ()  # the names that the data's numbers stand for, if it says

    @cached_property
    def _numbers(self) -> dict[str, int]:
        by_name = {name: number for number, name in enumerate(self.names)}
        numbered = self.numbered or (() if any(map(_is_number, self.names)) else self.names)
        return by_name | {str(number): by_name[name] for number, name in enumerate(numbered)}

    def number(self, label: object) -> int:
        if type(label) in (str, int) and str(label) in self._numbers:
            return self._numbers[str(label)]
        name = name_of(label)
        if name not in self._numbers:
            known = ", ".join(self.names)
            hint = " (if it is a class, list them all with --class-names)"
            raise RecordError(
                f"the label {name!r:.60} is none of: {known:.200}{hint}", "unknown class"
            )
        return self._numbers[name]


def name_of(label: object) -> str:
    label = label.item() if hasattr(label, "item") and getattr(label, "ndim", None) == 0 else label
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    name = str(label).strip() if isinstance(label, str | int) else ""
    if not name:
        raise RecordError(f"a class is a name or a whole number, not {label!r:.60}", "bad label")
    return name.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", name) else name  # as pandas writes


def _is_number(name: str) -> bool:
    return name.isascii() and name.removeprefix("-").isdigit() and str(int(name[:20])) == name


def declared_by(inputs: Sequence[Input], column: str) -> Classes | None:
    """Return the names that the inputs' own schema gives, as a ClassLabel does."""
    input_of = {
        tuple(names): input.name
        for input in inputs
        for name, names in input.class_names.items()
        if folded(name) == folded(column)
    }
    if len(input_of) > 1:
        raise DataError(f"{' and '.join(input_of.values())} name their classes differently.")
    if not input_of:
        return None
    [in_order] = input_of
    return Classes(in_order, numbered=in_order)


def _refuse_doubtful(names: list[str]) -> None:
    advice = "Mend the data, or list the classes with --class-names: any other label is then bad."
    for name in names:
        if re.fullmatch(r"-?\d*[.,]\d+(e-?\d+)?|\[.*\]", name):
            raise DataError(f"The label {name!r:.60} is a score or a list, not one class. {advice}")
    number = next(filter(_is_number, names), None)
    if number:
        word = next(name for name in names if not _is_number(name))
        raise DataError(f"The labels mix numbers ({number}) and names ({word!r:.60}). {advice}")
    seen: dict[str, str] = {}
    for name in names:
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        other = seen.setdefault(folded, name)
        if other != name:
            raise DataError(f"The labels {other!a} and {name!a} look like one class. {advice}")


def collected(labels: Iterable[object]) -> Classes:
    """Return the classes that occur. Numbers keep their values; names are sorted."""
    names: set[str] = set()
    for label in labels:
        try:
            names.add(name_of(label))
        except RecordError:  # reported with its line when the record is prepared
            continue
        if len(names) > _MOST:
            raise UsageError(f"There are over {_MOST:,} labels. For plain text, pass --task text.")
    if not names or not all(map(_is_number, names)):
        _refuse_doubtful(sorted(names))
        return Classes(tuple(sorted(names)))
    numbers = sorted(map(int, names))
    if numbers == [-1]:
        raise DataError(
            "Every label is -1, so the data has no classes. For text, pass --task text."
        )
    if numbers[0] == -1 and 0 in numbers:  # by custom, -1 beside 0, 1, ... means no label
        numbers = numbers[1:]
    in_place = numbers[0] >= 0 and numbers[-1] < _MOST
    return Classes(tuple(map(str, range(numbers[-1] + 1) if in_place else numbers)))
