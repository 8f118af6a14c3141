"""Make a view again from the recipe in a loader's state."""

from collections.abc import Mapping
from typing import TypeGuard

from h5store.errors import StateError, UsageError
from h5store.order import selection
from h5store.packing.fit import LONGEST_ROW
from h5store.source import Source
from h5store.views.packed import Packed, PackOptions, recut
from h5store.views.view import View
from h5store.views.where import where_again

_LONGEST = 1 << 24  # tokens in a row that is cut from other rows


def rebuild(recipe: object, stores: Mapping[str, Source], size: int | None = None) -> View:
    """Make a view again from a state's recipe and the stores, by fingerprint."""
    try:
        view = _rebuild(recipe, stores)
    except UsageError as error:
        raise StateError(f"This loader state is damaged: {error}") from None
    if size not in (None, view.size):
        raise StateError(f"This loader state is damaged: {view.size:,} samples are not {size:,}.")
    return view


def _rebuild(recipe: object, stores: Mapping[str, Source]) -> View:
    match recipe:
        case str() if recipe in stores:
            return View(stores[recipe])
        case str():
            raise StateError(
                f"The run read a store with the fingerprint {recipe:.60}, which is not among "
                "those given. `h5store info` shows a store's fingerprint."
            )
        case ["join", *parts] if parts:
            views = [_rebuild(part, stores) for part in parts]
            try:
                return View.beside(views)
            except UsageError as error:  # the stores were opened otherwise; the state may be whole
                raise StateError(f"Open the stores as the run did. {error}") from None
        case [["seq_len", length], str(store)] if _is_width(length, _LONGEST):
            return View(recut(_rebuild(store, stores).store, length))
        case [["pack", *options], part]:
            return View(_packed(_rebuild(part, stores), options))
        case [["where", str(expression), str(hashed)], part]:
            return where_again(_rebuild(part, stores), expression, hashed)
        case [pick, part]:
            parent = _rebuild(part, stores)
            return parent.picked(selection.from_recipe(pick, parent.size))
    raise UsageError(f"{recipe!r:.60} names no view.")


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
