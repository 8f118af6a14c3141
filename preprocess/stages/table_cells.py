"""Tell which columns of a CSV or TSV file hold numbers or bools, and read their cells."""

import re
from collections import Counter

from h5store.errors import DataError

_NULLS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "\\n"}
_BOOLS = {"true": True, "false": False}
_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,18})")
# Programs write an exponent with its sign. Without one, `12e4567` is a commit.
_FRACTION = re.compile(
    r"[-+]?(inf|(?=\.?[0-9])(0|[1-9][0-9]*)?(\.(?P<decimals>[0-9]*))?"
    r"(?P<exponent>e([-+]([0-2]?[0-9])?[0-9]|[0-9]))?)"
)
_LIKE_A_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?")
_WITH_A_COMMA = re.compile(r"-?[0-9][0-9.\s]*,[0-9]+(\.[0-9]+)?")  # 1,234 has two readings
_COMMAS = "numbers with a comma"


def parse(cell: object) -> object:
    """Read a cell of a column of numbers or bools. Text that a number would change stays text."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip().lower()
    if text in _NULLS:
        return None
    if _WHOLE.fullmatch(text) and -(2**63) <= int(text) < 2**63:
        return int(text)
    if _FRACTION.fullmatch(text) and not text.lstrip("+-").isdecimal():
        return float(text)
    return _BOOLS.get(text, cell)


class Survey:
    """What all the cells of one column hold."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()  # by the kind of cell
        self._first: dict[str, str] = {}  # where each of those first appears
        self._decimals: set[int] = set()
        self._has_padding = False  # such as 3.10
        self._has_codes = False  # such as 007

    def add(self, cell: object, file: str, line: int) -> None:
        value = parse(cell)
        if value is None or not isinstance(cell, str):
            return
        text = cell.strip().lower()
        kind = {bool: "bools", str: "words"}.get(type(value), "numbers")
        if kind == "words" and _WITH_A_COMMA.fullmatch(text):
            kind = _COMMAS
        self._counts[kind] += 1
        if kind not in self._first:
            self._first[kind] = f"{file}, line {line}: {cell!r:.60}"
        if kind == "words" and _LIKE_A_NUMBER.fullmatch(text):
            self._has_codes = True
        fraction = isinstance(value, float) and _FRACTION.fullmatch(text)
        if fraction and fraction["decimals"] and not fraction["exponent"]:
            self._decimals.add(len(fraction["decimals"]))
            self._has_padding |= len(fraction["decimals"]) > 1 and text.endswith("0")

    def is_text(self) -> bool:
        """Say whether the cells are mostly words, or numbers would lose something of them."""
        # A price has the same decimals in every cell, and the versions 3.9 and 3.10 do not.
        has_versions = self._has_padding and len(self._decimals) > 1
        is_mostly_words = 2 * self._counts["words"] >= self._counts.total()
        return has_versions or self._has_codes or is_mostly_words

    def check(self, name: str, skips_bad_records: bool) -> None:
        """Refuse a column that is no text, if some of its cells cannot be read."""
        usual, *others = (kind for kind, _ in self._counts.most_common())
        as_text = "or keep the column as text with a --record-fn"
        if usual == _COMMAS:
            raise DataError(
                f"{self._first[usual]} is in the column {name!r}, and its comma may mark decimals "
                f"or thousands. Write the numbers as in 1234.5, {as_text}."
            )
        if others and not skips_bad_records:
            raise DataError(
                f"{self._first[others[0]]} is in the column {name!r}, which holds {usual}. Mend "
                f"the cell, pass --on-error skip, {as_text}."
            )
