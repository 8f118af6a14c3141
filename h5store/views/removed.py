"""What a run has blanked, in terms that hold for other stores too, and whether a view undoes it."""

from collections.abc import Collection, Iterable
from contextlib import suppress

import numpy as np

from h5store.errors import UsageError
from h5store.hashing import Indices
from h5store.order.stream import Removal
from h5store.source import Blank, Source
from h5store.views.contents import HASHES, content_hashes
from h5store.views.scan import scan
from h5store.views.sharing import file_hashes, held_samples
from h5store.views.view import View
from h5store.views.where import matching
from h5store.views.without import find_lines

MOST_LISTED = 4096  # documents of one store in a state. Of more, it holds files and expressions.
_SHOWN = 5


def removed_from(views: Iterable[View]) -> tuple[Removal, ...]:
    removed: set[Removal] = set()
    for part in (part for view in views for part in view.store.walk()):
        if part.blank:
            removed.update(_removals(part.leaves[0], part.blank))
    return tuple(sorted(removed))


def comes_back(removed: Collection[Removal], view: View) -> str:
    """Say how a view could give a removed document, or blanks another in its place."""
    held = held_samples(view.store, (rows for _, rows in view.steps()))
    blanks = {id(part.leaves[0]): part.blank for part in view.store.walk() if part.blank}
    for store in view.store.leaves:
        blank = blanks.get(id(store))
        try:
            documents = _removed_in(store, removed)
        except UsageError as error:
            return str(error)
        misplaced = _misplaced(store, blank, removed) if blank else ""
        if misplaced:
            return misplaced
        blanked = (
            set(zip(blank.samples.tolist(), blank.places.tolist(), strict=True)) if blank else ()
        )
        documents = documents[held[store.fingerprint][documents[:, 0]]]
        back = [document for document in map(tuple, documents.tolist()) if document not in blanked]
        if back:
            origins = [_origin(store, *document) for document in back[:_SHOWN]]
            return (
                f"it holds {len(back):,} of the documents that the run removed, such as "
                f"{origins} (call without() on it too)"
            )
    return ""


def left_in(removed: Collection[Removal], view: View) -> str:
    """Say how a view gives a line that another store of the same file blanks. No token is read."""
    for part in view.parts if removed else ():
        blanked = {id(source.leaves[0]) for source in part.store.walk() if source.blank}
        others = [store for store in part.store.leaves if id(store) not in blanked]
        files = {hashed for store in others for hashed in file_hashes(store)}
        lines = [old._replace(content="") for old in removed if old.line and old.file_hash in files]
        back = comes_back(lines, part) if lines else ""
        if back:
            return back
    return ""


def _removals(store: Source, blank: Blank) -> list[Removal]:
    hashes = dict(zip((file.path for file in store.inputs), file_hashes(store), strict=True))
    if len(blank.samples) > MOST_LISTED:
        files = list(hashes.items())[:MOST_LISTED]
        return [
            Removal(path, hashed, 0, expression or "")
            for path, hashed in files or [(store.path, store.fingerprint)]
            for expression in blank.calls.values()
        ]
    origins = map(
        _origin, [store] * len(blank.samples), blank.samples.tolist(), blank.places.tolist()
    )
    contents = [""] * len(blank.samples)
    if store.width is None:
        words = content_hashes(store, blank.samples, downloads=False)[:, 0]
        contents = [f"{word:016x}" for word in words.tolist()]
    return [
        Removal(path, hashes.get(path, store.fingerprint), line, content)
        for (path, line), content in zip(origins, contents, strict=True)
    ]


def _origin(store: Source, sample: int, place: int) -> tuple[str, int]:
    origins = store.origin(sample)
    return origins[place] if origins else (store.path, sample + 1)


def _removed_in(store: Source, removed: Collection[Removal]) -> Indices:
    """Return a store's removed documents as [n, 2]: a sample, and the document's place in it.

    They are found by their lines in files that are unchanged, and anywhere by their ids.
    """
    first_lines = dict(zip(file_hashes(store), store.lines.edges, strict=False))
    paths = {file.path for file in store.inputs}
    lines, expressions, contents = [], set(), set()
    for path, hashed, line, content in removed:
        unchanged = hashed in first_lines
        if line and unchanged:
            lines.append(first_lines[hashed] + line)
        if line and content and store.width is None:
            contents.add(int(content, 16))
        elif not line and (unchanged or path in paths or hashed == store.fingerprint):
            expressions.add((path, content))
        elif path in paths and not unchanged:
            raise _cannot_tell(path, "it has changed, and rows cannot be compared")
    documents = []
    if contents and store.layout.sequences:
        words = scan(View(store), HASHES)[:, 0]
        # numpy 2.0's other way overflows on such numbers.
        documents.append(
            np.flatnonzero(np.isin(words, np.array([*contents], np.uint64), kind="sort"))
        )
    for expression, path in {expression: path for path, expression in expressions}.items():
        with suppress(UsageError):
            documents.append(matching(View(store), expression))
            continue
        raise _cannot_tell(path, "they were too many to list, and no expression finds them here")
    whole = np.concatenate([np.zeros(0, np.int64), *documents])
    by_line = find_lines(store, np.unique(np.array(lines, np.int64)))[0]
    return np.unique(np.concatenate([np.stack([whole, 0 * whole], axis=1), by_line]), axis=0)


def _misplaced(store: Source, blank: Blank, removed: Collection[Removal]) -> str:
    """A line that was removed before may hold another document once its file has changed."""
    if None not in blank.calls.values():
        return ""
    places = {(old.path, old.line) for old in removed}
    contents = {old.content for old in removed}
    for now in _removals(store, blank):
        if now.line and (now.path, now.line) in places and now not in removed:
            hashes = {old.file_hash for old in removed if old.path == now.path}
            if now.content not in contents and now.file_hash not in hashes:
                return (
                    f"{now.path} has changed, and its line {now.line} is no longer the document "
                    "that the run removed (name that document's new line, if it is still there)"
                )
    return ""


def _cannot_tell(path: str, reason: str) -> UsageError:
    return UsageError(
        f"the run removed documents of {path}, and they cannot be looked for, since {reason}"
    )
