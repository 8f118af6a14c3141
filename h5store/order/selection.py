"""Ways to pick some of a dataset's indices. Each maps new indices to old ones by arithmetic."""

import base64
import contextlib
import math
import zlib
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
import xxhash

from h5store.core.runs import Runs
from h5store.errors import OutOfRangeError, StateError, UsageError
from h5store.hashing import Indices, derive, key

_LISTED_IN_STATE = 256
_TABLE_LEVELS = 12
_STRETCHES, _LEAST_STRETCH = 8, 256
_MANY = 4096  # indices. Where so many lie close together, as for `pack`, a stretch is listed whole


class Selection(Protocol):
    size: int
    ascending: bool
    recipe: list[Any]  # JSON: its identity, and enough for `from_recipe`

    def __call__(self, indices: Indices) -> Indices: ...


class Ranges:
    def __init__(self, ranges: Iterable[range]) -> None:
        kept = [r if len(r) > 1 else range(r[0], r[0] + 1) for r in ranges if r]
        self.size = sum(map(len, kept))
        self.ascending = all(r.step > 0 for r in kept) and all(
            one[-1] <= next_[0] for one, next_ in pairwise(kept)
        )
        self.recipe: list[Any] = ["ranges", *([r.start, len(r), r.step] for r in kept)]
        self._starts, sizes, self._steps = np.array(self.recipe[1:], np.int64).reshape(-1, 3).T
        self._firsts = np.cumsum(sizes) - sizes
        in_order = self.ascending and (self._steps == 1).all()
        self.runs = Runs(self._starts, sizes) if in_order else None

    def __call__(self, indices: Indices) -> Indices:
        which = np.searchsorted(self._firsts, indices, "right") - 1
        picked = self._starts[which] + (indices - self._firsts[which]) * self._steps[which]
        return np.asarray(picked, np.int64)


class Share(Ranges):
    """A share of the indices, as a few runs: that from `low` to `high` of each of some stretches.

    A stretch is counted from a seeded place, and goes on at its start. Shares whose bounds do not
    overlap are disjoint.
    """

    def __init__(self, total: int, seed: int, low: float, high: float) -> None:
        count, ranges = Share._stretches(total), []
        for number in range(count):
            start, stop = total * number // count, total * (number + 1) // count
            size, noise = stop - start, int(key("share", seed, number))
            rounding, turn = Fraction(noise >> 48, 1 << 16), noise % size
            first, last = (turn + int(Fraction(bound) * size + rounding) for bound in (low, high))
            ranges.append(range(start + max(first - size, 0), start + max(last - size, 0)))
            ranges.append(range(start + min(first, size), start + min(last, size)))
        super().__init__(ranges)
        self.recipe = ["share", total, seed, low, high]

    @staticmethod
    def least(total: int) -> Fraction:
        """Return a share that is sure to hold an index."""
        return Fraction(2 * Share._stretches(total), total)

    @staticmethod
    def _stretches(total: int) -> int:
        return max(1, min(_STRETCHES, total // _LEAST_STRETCH))


class Listed:
    def __init__(self, indices: Any, total: int) -> None:
        try:
            listed = np.asarray(indices if hasattr(indices, "__len__") else list(indices))
        except (TypeError, ValueError):
            listed = np.array(None)
        if listed.ndim != 1 or (listed.size and listed.dtype.kind not in "iu"):
            raise UsageError(f"Indices must be a flat list of whole numbers, not {indices!r:.60}.")
        outside = listed[(listed < -total) | (listed >= total)]
        if len(outside):
            raise OutOfRangeError(f"Index {outside[0]} is out of range for {total:,} samples.")
        self._listed: Indices = listed.astype("<i8") % max(total, 1)
        self.size = len(listed)
        self.ascending = bool((np.diff(self._listed) >= 0).all())
        self.recipe: list[Any] = (
            ["listed", *self._listed.tolist()]
            if self.size <= _LISTED_IN_STATE
            else ["long list", xxhash.xxh3_64_hexdigest(self._listed.tobytes())]
        )

    def __call__(self, indices: Indices) -> Indices:
        return self._listed[indices]


class AllBut:
    """All of `total` indices but a few, which ascend. A state holds about 3 bytes of each."""

    ascending = True

    def __init__(self, total: int, left_out: Indices) -> None:
        self.size, self._kept_before = total - len(left_out), left_out - np.arange(len(left_out))
        gaps = np.diff(self._kept_before, prepend=0).astype("<i8").tobytes()
        packed = base64.b64encode(zlib.compress(gaps)).decode()
        self.recipe: list[Any] = ["all but", packed, xxhash.xxh3_64_hexdigest(gaps)]

    def __call__(self, indices: Indices) -> Indices:
        return indices + self._kept_before.searchsorted(indices, "right")


class Sampled:
    """A seeded sample of `count` in `total` indices, or the `rest` of them, in ascending order.

    The range is halved again and again, and a hash decides how many of the chosen lie in each
    half, with the mean and about the spread of a draw without replacement. So every index is
    equally likely, and the n-th is found without listing the others.
    """

    ascending = True

    def __init__(self, total: int, count: int, seed: int, salt: str, rest: bool = False) -> None:
        self.size = total - count if rest else count
        self.recipe: list[Any] = ["sampled", total, count, seed, salt, rest]
        self._root = np.array([[0], [total], [count]], np.int64)
        self._key = key("sample", seed, salt)
        self._rest = rest

    def __call__(self, indices: Indices) -> Indices:
        if len(indices) >= _MANY and np.ptp(indices) < 4 * len(indices):
            first = int(indices.min())
            return self._between(first, int(indices.max()) + 1)[indices - first]
        nodes, firsts = self._table
        which = np.searchsorted(firsts, indices, "right") - 1
        start, width, chosen = nodes[:, which]
        wanted = indices - firsts[which]
        while (width > 1).any():
            half, left = self._halve(start, width, chosen)
            mine = half - left if self._rest else left
            right = wanted >= mine
            wanted = wanted - mine * right
            start = start + half * right
            width = np.where(right, width - half, half)
            chosen = np.where(right, chosen - left, left)
        picked: Indices = start
        return picked

    def _between(self, first: int, stop: int) -> Indices:
        """List a stretch of the sample, halving each node once for all the indices in it."""
        start, width, chosen = self._root
        before = np.zeros(1, np.int64)  # the first new index in each node
        picked = np.empty(stop - first, np.int64)
        while len(start):
            size = width - chosen if self._rest else chosen
            low = np.maximum(before, first)
            wanted = np.minimum(before + size, stop) - low
            full = (wanted > 0) & (size == width)
            places = Runs(low[full] - first, wanted[full]).numbers()
            picked[places] = Runs((start + low - before)[full], wanted[full]).numbers()
            mixed = (wanted > 0) & ~full
            start, width, chosen, before = start[mixed], width[mixed], chosen[mixed], before[mixed]
            half, left = self._halve(start, width, chosen)
            before = np.append(before, before + (half - left if self._rest else left))
            start, width = np.append(start, start + half), np.append(half, width - half)
            chosen = np.append(left, chosen - left)
        return picked

    @cached_property
    def _table(self) -> tuple[Indices, Indices]:
        """The top levels, which all look-ups share, and the first new index in each node."""
        nodes = self._root
        for _ in range(min(_TABLE_LEVELS, int(nodes[1, 0]).bit_length())):
            start, width, chosen = nodes
            half, left = self._halve(start, width, chosen)
            children = [[start, half, left], [start + half, width - half, chosen - left]]
            nodes = np.stack(children, axis=2).reshape(3, -1)
            nodes = nodes[:, nodes[1] > 0]
        sizes = nodes[1] - nodes[2] if self._rest else nodes[2]
        return nodes, np.cumsum(sizes) - sizes

    def _halve(self, start: Indices, width: Indices, chosen: Indices) -> tuple[Indices, Indices]:
        """Return the width of each node's left half, and how many of the chosen lie in it."""
        half = width >> 1
        noise = derive(self._key, start + half)  # no two nodes have the same middle
        # Only operations that IEEE 754 rounds exactly, so that every machine agrees.
        variance = chosen / np.maximum(width - 1, 1) * (width - chosen) / 4
        reach = np.sqrt(3 * np.maximum(variance - 0.25, 0))
        spread = reach * ((noise >> 32) * 2.0**-31 - 1)
        rounding = (noise & 0xFFFFFFFF) * 2.0**-32
        left = (half / width * chosen + spread + rounding).astype(np.int64)
        return half, np.clip(left, chosen - (width - half), np.minimum(half, chosen))


def identity(recipe: Any) -> Any:
    """Return what a fingerprint takes of a recipe: of a scan, its choice and not its words."""
    match recipe:
        case ["where" | "unique" | "difference" | "part", *_, hashed]:
            return ["where", hashed]
        case ["all but", _, hashed]:
            return ["all but", hashed]
    return recipe


def from_recipe(recipe: Any, total: int) -> Selection:
    """Make a pick from `total` indices again. The recipe comes from a state, so it is checked."""
    match recipe:
        case ["ranges", *spans] if all(_is_span(span, total) for span in spans):
            return Ranges(range(start, start + size * step, step) for start, size, step in spans)
        case ["share", int(whole), int(seed), float(low), float(high)] if (
            0 <= low <= high <= 1 and 0 < whole == total
        ):
            return Share(total, seed, low, high)
        case ["listed", *indices] if all(type(i) is int and 0 <= i < total for i in indices):
            return Listed(indices, total)
        case ["sampled", int(whole), int(count), int(seed), str(salt), bool(rest)] if (
            0 <= count <= whole == total
        ):
            return Sampled(total, count, seed, salt, rest)
        case ["all but", str(packed), str()]:
            with contextlib.suppress(ValueError, zlib.error):
                data = zlib.decompressobj().decompress(base64.b64decode(packed), 8 * total + 8)
                gaps = np.frombuffer(data, "<i8")
                if gaps.min(initial=0) >= 0 and sum(gaps.tolist()) + len(gaps) <= total:
                    return AllBut(total, gaps.cumsum() + np.arange(len(gaps)))
        case ["long list", str()]:
            raise StateError(
                f"This run read a list of over {_LISTED_IN_STATE:,} indices, which its state does "
                "not hold. Build the loader as the run did, load the state, and call "
                "loader.trace(step)."
            )
    raise StateError(f"This loader state is damaged: {recipe!r:.60} picks from no {total:,} rows.")


def _is_span(span: Any, total: int) -> bool:
    match span:
        case [int(start), int(size), int(step)] if size > 0 and 0 < abs(step) <= total:
            return 0 <= start < total and 0 <= start + (size - 1) * step < total
    return False


def subset(text: str, total: int) -> Ranges:
    """Parse fraction ranges such as "0.1-0.3,0.7-1.0"."""
    ranges, end = [], Fraction(0)
    for part in str(text).split(","):
        try:
            start, stop = (Fraction(str(float(edge))) for edge in part.split("-"))
        except ValueError:
            raise UsageError(f"{part!r} is not a range of fractions such as 0.1-0.3.") from None
        if not start < stop <= 1:
            raise UsageError(f"The range {part!r} must rise and lie between 0 and 1.")
        if start < end:
            raise UsageError(f"The range {part!r} overlaps or precedes the one before it.")
        ranges.append(range(int(start * total), int(stop * total)))
        end = stop
    return Ranges(ranges)


def shares(numbers: Mapping[str, float], what: str) -> dict[str, Fraction]:
    """Return named weights or ratios as the decimals that were typed: 0.1 is one tenth."""
    if not isinstance(numbers, Mapping) or not numbers:
        raise UsageError(f"Give each {what} by name, as a dict, not {numbers!r:.60}.")
    exact = {}
    for name, number in numbers.items():
        if not isinstance(name, str) or not name:
            raise UsageError(f"The name of a {what} must be text, not {name!r}.")
        try:
            exact[name] = Fraction(str(float(number)))
        except (TypeError, ValueError, OverflowError):
            exact[name] = Fraction(-1)
        if exact[name] < 0:
            raise UsageError(f"The {what} of {name!r} is {number!r}. Give a number, 0 or more.")
    if not any(exact.values()):
        raise UsageError(f"Every {what} in {dict(numbers)} is 0. One must be positive.")
    return exact


def bounds(ratios: Mapping[str, float]) -> dict[str, tuple[Fraction, Fraction]]:
    """Return each part's stretch of the numbers from 0 to 1. They lie in the order of the names."""
    exact = shares(ratios, "ratio")
    whole = sum(exact.values())
    if math.isclose(whole, 1):  # thirds, say
        exact = {name: ratio / whole for name, ratio in exact.items()}
    elif whole > 1:
        raise UsageError(f"The ratios {dict(ratios)} add up to {float(whole):g}, more than 1.")
    names = sorted(exact)  # the order of a dict does not change the split
    edges = accumulate((exact[name] for name in names), initial=Fraction(0))
    return dict(zip(names, pairwise(edges), strict=True))


def split(total: int, ratios: Mapping[str, float], seed: int) -> dict[str, list[Selection]]:
    """Return for each name the picks that lead to its part, to be applied in turn."""
    names = bounds(ratios)
    edges = [0, *(round(high * total) for _, high in names.values())]
    edges += [total] * (edges[-1] < total)  # the samples that no part takes

    def path(part: int) -> list[Selection]:
        """Halve the parts again and again, so that a thousand of them nest only ten deep."""
        steps: list[Selection] = []
        low, high = 0, len(edges) - 1
        while high - low > 1:
            middle = (low + high) // 2
            size, count = edges[high] - edges[low], edges[middle] - edges[low]
            salt = f"split {low}-{high} of {total}"
            steps.append(Sampled(size, count, seed, salt, rest=part >= middle))
            low, high = (middle, high) if part >= middle else (low, middle)
        return steps

    parts = {name: path(part) for part, name in enumerate(names)}
    return {name: parts[name] for name in ratios}
