"""Make a view again from the recipe in a loader's state."""

from collections.abc import Mapping
from typing import TypeGuard

from h5store.errors import Error, StateError, UsageError
from h5store.order import selection, state
from h5store.order.stream import Stream
from h5store.packing.fit import LONGEST_ROW
from h5store.source import Source
from h5store.views import contents
from h5store.views.packed import Packed, PackOptions, recut
from h5store.views.seen import Seen
from h5store.views.view import View
from h5store.views.where import filtered

_LONGEST = 1 << 24  # tokens in a row that is cut from other rows

# By fingerprint: a view, or the recipe of one that has not been needed yet.
_Known = dict[str, object]


def view_of(stream: Stream, name: str, views: Mapping[str, View]) -> View | None:
    """Return a source's view. One that has left the run is made again, if its stores are here."""
    if name in views:
        return views[name]
    stores = {store.fingerprint: store for view in views.values() for store in view.stores}
    try:
        return rebuild(stream.sources[name].recipe, stores)
    except Error:
        return None


def seen_by(snapshot: state.Snapshot, views: Mapping[str, View]) -> Seen:
    """Return what a run has seen of its sources, also of those that have left it."""
    stream, timeline, step = snapshot
    if not views:
        raise UsageError("seen() finds documents in stores, so the data must be an HDF5Dataset.")
    reach, sources = timeline.at(step).start, {}
    if stream.length_groups:
        reach = stream.length_groups.window_at(reach).stop
    for name, draws in stream.draws_at(reach).items():
        if draws and stream.sources[name].recipe:
            view = view_of(stream, name, views)
            if view is None:
                raise UsageError(
                    f"The run has read {name!r}, which is no longer a source. To find what it "
                    "gave, add it to the Mixture with weight 0."
                )
            sources[name] = view
    return Seen(snapshot, sources)


def rebuild(recipe: object, stores: Mapping[str, Source], size: int | None = None) -> View:
    """Make a view again from a state's recipe and the stores, by fingerprint."""
    try:
        view = _rebuild(recipe, {name: View(store) for name, store in stores.items()})
    except UsageError as error:
        raise StateError(f"This loader state is damaged: {error}") from None
    if size not in (None, view.size):
        raise StateError(f"This loader state is damaged: {view.size:,} samples are not {size:,}.")
    return view


def _rebuild(recipe: object, known: _Known) -> View:
    match recipe:
        case str() if recipe in known:
            entry = known.pop(recipe)  # so that no recipe can be made of itself
            view = known[recipe] = entry if isinstance(entry, View) else _rebuild(entry, known)
            return view
        case str():
            raise StateError(
                f"The run read a store with the fingerprint {recipe:.60}, which is not among "
                "those given. `h5store info` shows a store's fingerprint."
            )
        case ["join", *parts] if parts:
            views = [_rebuild(part, known) for part in parts]
            try:
                return View.beside(views)
            except UsageError as error:  # the stores were opened otherwise; the state may be whole
                raise StateError(f"Open the stores as the run did. {error}") from None
        case [["seq_len", length], str(store)] if _is_width(length, _LONGEST):
            return View(recut(_rebuild(store, known).store, length))
        case [["pack", *options], part]:
            return View(_packed(_rebuild(part, known), options))
        case [["where" | "unique" | "difference" | "part", *_] as step, part]:
            return _scanned_again(_rebuild(part, known), list(step), known)
        case [pick, part]:
            parent = _rebuild(part, known)
            return parent.picked(selection.from_recipe(pick, parent.size))
    raise UsageError(f"{recipe!r:.60} names no view.")


def _scanned_again(view: View, step: list[object], known: _Known) -> View:
    """Columns are no part of a fingerprint, so the choice may differ, and its hash is compared."""
    try:
        match step[:-1]:
            case ["where", str(expression)]:
                pick = filtered(view, expression)
            case ["unique"]:
                pick = contents.unique(view)
            case ["difference", other]:
                pick = contents.difference(view, _documents(other, known))
            case ["part", str(by), int(seed), float(low), float(high)]:
                [pick] = contents.parts(view, by, seed, [(low, high)])
            case _:
                raise StateError(f"This loader state is damaged: {step!r:.60} names no view.")
    except UsageError as error:
        raise StateError(f"The run's filter cannot be applied again. {error}") from None
    if pick.recipe[-1] != step[-1]:
        raise StateError(
            f"The run filtered by {step[:-1]!r:.200}, which chooses other documents of "
            f"{view.store.path} than it did then. Give the store with the columns that the run saw."
        )
    return view.picked(pick)


def _documents(recipe: object, known: _Known) -> contents.Documents:
    match recipe:
        case ["seen", dict(saved), list(names), dict(table)]:
            known |= table | known
            snapshot = state.load(saved)
            sources = {name: one for name, one in snapshot.stream.sources.items() if name in names}
            return Seen(snapshot, {n: _rebuild(s.fingerprint, known) for n, s in sources.items()})
    return _rebuild(recipe, known)


def _packed(view: View, options: list[object]) -> Packed:
    match options:
        case [[_, *_] as given, str(packing), str(overlong), None | int() as seed]:
            widths = [width for width in given if _is_width(width, LONGEST_ROW)]
            if len(widths) == len(given) and view.store.width is None and view.size:
                target = widths[-1] if widths[-1] != widths[0] else None
                return Packed(view, PackOptions(widths[0], packing, overlong, target), seed)
    raise UsageError(f"{options!r:.60} packs no documents.")


def _is_width(value: object, most: int) -> TypeGuard[int]:
    return type(value) is int and 0 < value <= most
