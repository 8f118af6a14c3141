"""From a mixture's arguments to the share of each source, by position."""

from collections.abc import Mapping
from fractions import Fraction

from h5store.errors import UsageError
from h5store.order import selection
from h5store.order.timeline import LAST
from h5store.validation import integer, suggest
from h5store.views.view import View


def schedule_of(
    sizes: dict[str, int],
    weights: Mapping[str, float] | None,
    later: Mapping[int, Mapping[str, float]],
    sample_size: Mapping[str, Fraction],
) -> dict[int, dict[str, float]]:
    """Return shares that sum to 1 by position. Sources of weight 0 are left out.

    `sample_size` says how much of the weights' unit one sample of each source is.
    """
    if not isinstance(later, Mapping):
        raise UsageError(f"A schedule is a dict of weights by position, not {later!r:.60}.")
    given = {integer("A position in the schedule", at, 0): stage for at, stage in later.items()}
    last = max(given, default=0)
    if last > LAST:
        raise UsageError(f"The schedule names position {last:,}, and a run ends at {LAST:,}.")
    if weights is not None and 0 in given:
        raise UsageError("Both weights and the schedule give the weights at position 0.")
    by_size = weights is None and 0 not in given
    given.setdefault(0, sizes if weights is None else weights)
    schedule = {}
    for position, stage in given.items():
        shares = selection.shares(stage, "weight")
        _check_names(shares, sizes, "a weight")
        if position or not by_size:
            shares = {name: share / sample_size[name] for name, share in shares.items()}
        total = sum(shares.values())
        schedule[position] = {
            n: float(s / total) for n, s in sorted(shares.items()) if s / total > 1e-300
        }
    unnamed = sizes.keys() - {name for stage in given.values() for name in stage}
    if unnamed:
        raise UsageError(f"Source {min(unnamed)!r} has no weight. Give it one, even if that is 0.")
    return schedule


def sample_sizes(
    unit: str, sizes: Mapping[str, int], views: Mapping[str, View]
) -> dict[str, Fraction]:
    """Return how much of a unit each source's mean sample is."""
    if unit == "samples":
        return dict.fromkeys(sizes, Fraction(1))
    if unit != "tokens":
        raise UsageError(f"unit is 'samples' or 'tokens', not {unit!r}.")
    means = {}
    for name in sizes:
        mean = views[name].mean_tokens if name in views else None
        if not mean:
            raise UsageError(f"Source {name!r} does not count its tokens, so use unit='samples'.")
        means[name] = mean
    return means


def samples_for(epochs: Mapping[str, float], sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the samples that make so many passes over each source, rounded to nearest."""
    passes = selection.shares(epochs, "number of epochs")
    _check_names(passes, sizes, "a number of epochs")
    unnamed = sizes.keys() - passes.keys()
    if unnamed:
        raise UsageError(
            f"Source {min(unnamed)!r} has no number of epochs. Give it one, even if that is 0."
        )
    counts = {name: round(passes[name] * size) for name, size in sizes.items()}
    for name, count in counts.items():
        if passes[name] and not count:
            raise UsageError(f"{epochs[name]} epochs of {name!r} are less than one sample.")
    if sum(counts.values()) > LAST:
        raise UsageError(f"These epochs make more than the {LAST:,} samples that a run can have.")
    return counts


def limits_of(
    max_epochs: float | Mapping[str, float] | None, sizes: Mapping[str, int]
) -> dict[str, int]:
    """Return the most samples that may be drawn from each source that has a limit."""
    if max_epochs is None:
        return {}
    by_name = max_epochs if isinstance(max_epochs, Mapping) else dict.fromkeys(sizes, max_epochs)
    passes = selection.shares(by_name, "max_epochs")
    _check_names(passes, sizes, "a max_epochs")
    return {name: round(most * sizes[name]) for name, most in passes.items()}


def _check_names(given: Mapping[str, Fraction], sizes: Mapping[str, int], what: str) -> None:
    unknown = given.keys() - sizes.keys()
    if unknown:
        name = min(unknown)
        raise UsageError(f"There is {what} for {name!r}, but no source{suggest(name, sizes)}.")
