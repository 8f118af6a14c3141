"""The classes of a classification data set, and each label's number."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from h5store.errors import DataError, RecordError, UsageError
from h5store.preprocess.sources import Input

_MOST = 100_000


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...] = ()
    numbered: bool = False  # the data holds numbers for these names, whatever the names look like

    @cached_property
    def _numbers(self) -> dict[str, int]:
        by_name = {name: number for number, name in enumerate(self.names)}
        by_number = {str(number): number for number in range(len(self.names))}
        if self.numbered or not any(map(_is_number, self.names)):
            return by_name | by_number
        return by_name

    def number(self, label: Any) -> int:
        name = name_of(label)
        if name not in self._numbers:
            known = ", ".join(self.names)
            raise RecordError(f"the label {name!r:.60} is none of: {known:.200}", "unknown class")
        return self._numbers[name]


def name_of(label: Any) -> str:
    label = label.item() if getattr(label, "ndim", None) == 0 else label
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if not isinstance(label, str | int) or not str(label).strip():
        raise RecordError(f"a class is a name or a whole number, not {label!r:.60}", "bad label")
    return str(label).strip()


def _is_number(name: str) -> bool:
    return name.isascii() and name.removeprefix("-").isdigit() and str(int(name[:20])) == name


def declared(inputs: Sequence[Input], column: str) -> Classes | None:
    """Return the names that the inputs' own schema gives, as a ClassLabel does."""
    found = {
        tuple(names): input.name
        for input in inputs
        for name, names in input.class_names.items()
        if name.strip().lower() == column.strip().lower()
    }
    if len(found) > 1:
        raise DataError(f"{' and '.join(found.values())} name their classes differently.")
    return Classes(next(iter(found)), numbered=True) if found else None


def _refuse_look_alikes(names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := seen.setdefault(folded, name)) != name:
            raise DataError(
                f"The labels {other!a} and {name!a} look like one class. Mend the data, or list "
                "the classes with --class-names: any other label is then a bad record."
            )


def collected(labels: Iterable[Any]) -> Classes:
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
        _refuse_look_alikes(sorted(names))
        return Classes(tuple(sorted(names)))
    numbers = sorted(map(int, names))
    if numbers[0] == -1 and 0 in numbers:  # by custom, -1 beside 0, 1, ... means no label
        numbers = numbers[1:]
    in_place = numbers[0] >= 0 and numbers[-1] < _MOST
    return Classes(tuple(map(str, range(numbers[-1] + 1) if in_place else numbers)))
