"""The expressions of `where`. They are parsed, and never run as Python.

As in SQL, a comparison with a null is unknown, and so is its opposite. NaN counts as null. A
document matches only if the whole expression is known to be true.
"""

import ast
import operator
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import cache, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from h5store.core.runs import Mask
from h5store.core.samples import Column
from h5store.core.schema import ColumnInfo
from h5store.errors import UsageError
from h5store.hashing import Indices
from h5store.validation import suggest

if TYPE_CHECKING:
    import pyarrow


TOKENS = "tokens"  # a document's length. In backticks, it is a column of that name.

_DEEPEST = 50
# Strings, names in backticks, and what would end a line. A quote that is left open takes the rest.
_SPECIAL = re.compile(r"""'(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?|`([^`]+)`|[#\n]""", re.DOTALL)
_QUOTED = "_quoted_column_"  # with a number, it stands for a name in backticks
# Each comparison's name in pyarrow, and its function for numbers
_COMPARISONS = {
    ast.Eq: ("equal", operator.eq),
    ast.NotEq: ("not_equal", operator.ne),
    ast.Lt: ("less", operator.lt),
    ast.LtE: ("less_equal", operator.le),
    ast.Gt: ("greater", operator.gt),
    ast.GtE: ("greater_equal", operator.ge),
}


class Operand(NamedTuple):
    """One side of a comparison: a literal, or a value for each document."""

    kind: str  # number, bool, string, list, or null where there is no value to tell by
    data: Any  # a literal string is UTF-8, and a column of strings is an array of pyarrow
    valid: Any = np.True_

    @staticmethod
    def of(info: ColumnInfo, column: Column) -> "Operand":
        """Strings may be given as they are, or encoded."""
        if info.only_nulls:
            return Operand("null", None, column.valid)
        if info.kind == "string":
            return Operand("string", _arrow_strings(column), column.valid)
        if info.kind != "number" or info.shape:
            return Operand("list", None, column.valid)
        if info.dtype.startswith("float"):
            return Operand("number", column.values, column.valid & ~np.isnan(column.values))
        return Operand("bool" if info.dtype == "bool" else "number", column.values, column.valid)


class Truth(NamedTuple):
    """Where something is known to be true, and where it is known to be false."""

    true: Mask
    false: Mask

    @staticmethod
    def of(holds: Any, known: Any) -> "Truth":
        return Truth(holds & known, ~holds & known)

    def opposite(self) -> "Truth":
        return Truth(self.false, self.true)

    def both(self, other: "Truth") -> "Truth":
        return Truth(self.true & other.true, self.false | other.false)

    def either(self, other: "Truth") -> "Truth":
        return Truth(self.true | other.true, self.false & other.false)


def _compare(how: ast.cmpop, first: Operand, second: Operand) -> Truth:
    """Compare operands of the same kind, unless one of them has only nulls."""
    known, (name, function) = first.valid & second.valid, _COMPARISONS[type(how)]
    if "null" in (first.kind, second.kind):
        return Truth(known, known)
    if first.kind == "string":
        return Truth.of(_arrow(name, _in_arrow(first), _in_arrow(second)), known)
    with np.errstate(over="ignore"):  # a literal may be too large for a narrow float
        return Truth.of(function(first.data, second.data), known)


def _contains(strings: Operand, part: bytes) -> Truth:
    if strings.kind == "null":
        return Truth(strings.valid, strings.valid)
    return Truth.of(_arrow("match_substring", strings.data, part), strings.valid)


def _is_in(values: Operand, choices: list[Any]) -> Truth:
    if values.kind == "null" or not choices:
        return Truth.of(np.False_, values.valid)
    if values.kind == "string":
        return Truth.of(_arrow("is_in", values.data, _arrow_literals(choices)), values.valid)
    dtype = values.data.dtype
    if dtype.kind in "iu":  # as floats, large ids that differ would be equal
        limits = np.iinfo(dtype)
        choices = [int(n) for n in choices if n == int(n) and limits.min <= n <= limits.max]
    with np.errstate(over="ignore"):
        return Truth.of(np.isin(values.data, np.array(choices, dtype), kind="sort"), values.valid)


# pyarrow compares millions of strings as UTF-8, which sorts as they do, with no Python objects.
# Everything passes as buffers, because its own conversions take half a second to import pandas.


def _arrow_strings(column: Column) -> "pyarrow.Array":
    import pyarrow

    if column.counts is None:
        column = column.encoded()
    assert column.counts is not None
    offsets = np.zeros(len(column.counts) + 1, np.int64)
    np.cumsum(column.counts, out=offsets[1:])
    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(column.values)]
    return pyarrow.Array.from_buffers(pyarrow.large_binary(), len(column.counts), buffers)


def _arrow_literals(texts: list[bytes]) -> "pyarrow.Array":
    data, counts = np.frombuffer(b"".join(texts), np.uint8), np.array([len(t) for t in texts])
    return _arrow_strings(Column(data, np.ones(len(texts), bool), counts))


def _in_arrow(strings: Operand) -> object:
    return _arrow_literals([strings.data])[0] if isinstance(strings.data, bytes) else strings.data


def _arrow(function: str, *arguments: object) -> Mask:
    from pyarrow import compute

    answers = getattr(compute, function)(*arguments)
    bits = np.unpackbits(np.frombuffer(answers.buffers()[1], np.uint8), bitorder="little")
    return bits[answers.offset : answers.offset + len(answers)].view(bool)


ReadColumn = Callable[[str], tuple[ColumnInfo, Column]]  # strings may come encoded


class _Name(NamedTuple):
    column: str | None  # None for the number of tokens


_Lookup = Callable[[_Name], Operand]
_Test = Callable[[_Lookup], Truth]


class Condition:
    """A checked expression. `names` are the columns that it needs."""

    def __init__(self, expression: str) -> None:
        if not isinstance(expression, str):
            raise UsageError(f'where takes text such as "score >= 3", not {expression!r:.60}.')
        self.expression = expression
        self.names: list[str] = []
        self.uses_tokens = False
        self._quoted: dict[str, str] = {}
        text = _SPECIAL.sub(self._as_python, expression).strip()
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text, mode="eval")
        except SyntaxError as error:
            raise self.error(f"it cannot be parsed ({error.msg})") from None
        except (RecursionError, MemoryError, ValueError):
            raise self.error("it cannot be parsed") from None
        try:
            self._test = self._compile(tree.body, 0)
        except RecursionError:  # while an error quoted a part of it
            raise self.error("it nests too deep") from None

    def __reduce__(self) -> tuple[object, ...]:
        return Condition, (self.expression,)

    def test(self, columns: Mapping[str, Column], tokens: Indices) -> Mask:
        """Return which documents in memory match, given their columns and their lengths."""
        for name in self.names:
            if name not in columns:
                raise self.error(
                    f"there is no column {name!r}{suggest(name, columns)}. The columns are: "
                    f"{', '.join(columns) or 'none'}"
                )
        return self.evaluate(lambda name: (columns[name].info(name), columns[name]), lambda: tokens)

    def evaluate(self, read_column: ReadColumn, read_tokens: Callable[[], Indices]) -> Mask:
        """Return which documents match. Only what the expression names is read, and only once."""

        @cache
        def lookup(name: _Name) -> Operand:
            if name.column is None:
                tokens = read_tokens()
                return Operand("number", tokens, np.ones(len(tokens), bool))
            return Operand.of(*read_column(name.column))

        return self._test(lookup).true

    def error(self, cause: str) -> UsageError:
        return UsageError(f"Cannot filter by {self.expression!r:.200}: {cause}.")

    def _as_python(self, match: re.Match[str]) -> str:
        if match[0] == "#":
            raise self.error("it cannot be parsed (it has a #)")
        if match[1] is None:
            return match[0].replace("\n", " ")
        stand_in = f"{_QUOTED}{len(self._quoted)}_"
        self._quoted[stand_in] = match[1]
        return f" {stand_in} "

    def _shown(self, node: ast.expr) -> str:
        text = ast.unparse(node)
        for stand_in, name in self._quoted.items():
            text = text.replace(stand_in, f"`{name}`")
        return f"{text:.60}"

    def _compile(self, node: ast.expr, depth: int) -> _Test:
        if depth > _DEEPEST:
            raise self.error(f"it nests more than {_DEEPEST} deep")
        match node:
            case ast.BoolOp(op, values):
                join = Truth.both if isinstance(op, ast.And) else Truth.either
                return _joined(join, [self._compile(value, depth + 1) for value in values])
            case ast.UnaryOp(ast.Not(), operand):
                return _negated(self._compile(operand, depth + 1))
            case ast.Compare(left, ops, rights):
                steps = zip([left, *rights], ops, rights, strict=False)
                return _joined(Truth.both, [self._comparison(*step) for step in steps])
            case ast.Name() | ast.Attribute():
                return self._comparison(node, ast.Eq(), ast.Constant(True))
        raise self._not_plain(node)

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> _Test:
        if isinstance(op, ast.In | ast.NotIn):
            test = self._membership(left, right)
            return test if isinstance(op, ast.In) else _negated(test)
        sides = self._operand(left), self._operand(right)
        names = [side for side in sides if isinstance(side, _Name)]
        if not names:
            raise self.error(f"neither {self._shown(left)} nor {self._shown(right)} is a column")
        if any(isinstance(side, Operand) and side.kind == "null" for side in sides):
            if not isinstance(op, ast.Eq | ast.NotEq | ast.Is | ast.IsNot):
                raise self.error("None has no order. Write `is None` or `is not None`")
            test = _is_null(names[0])
            return test if isinstance(op, ast.Eq | ast.Is) else _negated(test)
        if type(op) not in _COMPARISONS:
            raise self.error("`is` goes only with None. Write == or !=")

        def compared(lookup: _Lookup) -> Truth:
            first, second = (lookup(side) if isinstance(side, _Name) else side for side in sides)
            self._check_kinds(left, first, right, second)
            return _compare(op, first, second)

        return compared

    def _membership(self, left: ast.expr, right: ast.expr) -> _Test:
        item = self._operand(left)
        if isinstance(item, _Name) and isinstance(right, ast.Tuple | ast.List | ast.Set):
            return self._one_of(left, item, right.elts)
        text = None if isinstance(item, _Name) else self._operand(right)
        if not (isinstance(item, Operand) and item.kind == "string" and isinstance(text, _Name)):
            raise self.error("`in` is written as name in ('a', 'b'), or as 'part' in name")

        def has_part(lookup: _Lookup) -> Truth:
            self._check_kinds(left, item, right, lookup(text))
            return _contains(lookup(text), item.data)

        return has_part

    def _one_of(self, left: ast.expr, name: _Name, nodes: list[ast.expr]) -> _Test:
        literals = [self._literal(node) for node in nodes]
        examples = {one.kind: (node, one) for node, one in zip(nodes, literals, strict=True)}
        choices = [one.data for one in literals if one.kind != "null"]

        def one_of(lookup: _Lookup) -> Truth:
            values = lookup(name)
            for node, example in examples.values():
                self._check_kinds(left, values, node, example)
            return _is_in(values, choices)

        if "null" not in examples:
            return one_of
        return _joined(Truth.either, [one_of, _is_null(name)])

    def _check_kinds(
        self, left: ast.expr, first: Operand, right: ast.expr, second: Operand
    ) -> None:
        if "null" in (first.kind, second.kind):
            return
        for node, values in (left, first), (right, second):
            if values.kind == "list":
                raise self.error(f"{self._shown(node)} has several values for each document")
        if first.kind != second.kind:
            raise self.error(
                f"{self._shown(left)} is a {first.kind}, and cannot be compared with the "
                f"{second.kind} {self._shown(right)}"
            )

    def _operand(self, node: ast.expr) -> _Name | Operand:
        parts, first = [], node
        while isinstance(first, ast.Attribute):
            parts.append(first.attr)
            first = first.value
        if not isinstance(first, ast.Name):
            return self._literal(node)
        if first.id == TOKENS and not parts:
            self.uses_tokens = True
            return _Name(None)
        name = ".".join(self._quoted.get(part, part) for part in [first.id, *reversed(parts)])
        if name not in self.names:
            self.names.append(name)
        return _Name(name)

    def _literal(self, node: ast.expr) -> Operand:
        match node:
            case ast.Constant(None):
                return Operand("null", None)
            case ast.Constant(bool(value)):
                return Operand("bool", value)
            case ast.Constant(str(text)):
                return Operand("string", text.encode(errors="surrogatepass"))
            case ast.Constant(int(number) | float(number)):
                if number > sys.float_info.max:
                    raise self.error("one of its numbers is too large")
                return Operand("number", number)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, ast.Constant() as operand):
                literal = self._literal(operand)
                if literal.kind == "number":
                    return Operand("number", -literal.data) if type(sign) is ast.USub else literal
            case ast.Name(word):
                raise self.error(f"a list holds only literals. For text, write {word!r}")
        raise self._not_plain(node)

    def _not_plain(self, node: ast.expr) -> UsageError:
        return self.error(
            f"{self._shown(node)} is no plain comparison. Use ==, !=, <, <=, >, >=, in, and, or "
            "and not, over columns, tokens and literals"
        )


def _joined(join: Callable[[Truth, Truth], Truth], tests: list[_Test]) -> _Test:
    return lambda lookup: reduce(join, (test(lookup) for test in tests))


def _negated(test: _Test) -> _Test:
    return lambda lookup: test(lookup).opposite()


def _is_null(name: _Name) -> _Test:
    return lambda lookup: Truth(~lookup(name).valid, lookup(name).valid)
