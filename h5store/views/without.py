"""Find documents by their origins or an expression, and blank them.

A blank document's ids are padding, and none is a target. Nothing moves, so the fingerprint stays,
and a run resumes with every other token in its place.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from h5store.core.conditions import Condition
from h5store.core.runs import Mask, Partition, Runs
from h5store.core.samples import BLANK, LABEL, START, Fields, Samples, Tokens
from h5store.core.schema import IGNORE
from h5store.errors import UsageError
from h5store.hashing import Indices, digest
from h5store.source import Blank, Origins, Source, TokenSource, TokenWrapper
from h5store.tokenizer import require_tokenizer
from h5store.urls import redact
from h5store.validation import integer, suggest
from h5store.views.view import View
from h5store.views.where import matching, refuse_added

Origin = tuple[str, int]

_AT_ONCE = 1 << 20  # documents
_ROWS_AT_ONCE = 256
_SHOWN = 5


def without(views: Sequence[View], unwanted: str | Iterable[Origin]) -> list[View]:
    """Return the views with some documents blank: those of an expression, or of (file, line).

    Each origin must match in one of the views' stores, though not within the view itself.
    """
    stores = {id(store): store for view in views for store in view.store.leaves}
    expression = unwanted if isinstance(unwanted, str) else None
    if expression is None:
        matches = _by_origin(stores, _checked_origins(unwanted))
    else:
        for view in views:
            refuse_added(view.store, Condition(expression))
        matches = _by_expression(stores, expression)
    return [_blanked_view(view, matches, expression) for view in views]


def removals(source: Source) -> list[str]:
    """Return a digest of each call of `without` that blanked some of a source, sorted."""
    return sorted({call for part in source.walk() if part.blank for call in part.blank.calls})


def _blanked_view(view: View, matches: dict[int, Indices], expression: str | None) -> View:
    """Each store's matches are [documents, 2]: a sample, and the document's place in it."""
    # The digest names what was blanked, so it holds however the documents were asked for.
    named = [(store.fingerprint, matches[id(store)], store.width) for store in view.store.leaves]
    hashes = [(name, _hashed(at if width else at[:, 0])) for name, at, width in named if len(at)]
    call = {digest("without", hashes): expression}

    def blanked(source: Source) -> Source:
        [store] = source.leaves
        documents, calls = matches[id(store)], call
        if not len(documents):
            return source
        if not store.layout.sequences:
            raise UsageError(f"{store.path} holds fields of your own, and no tokens to blank.")
        require_tokenizer(store, "without")
        if source.blank:
            documents = np.concatenate([np.stack(source.blank[:2], axis=1), documents])
            calls = source.blank.calls | call
        order = np.lexsort(documents.T[::-1])
        distinct = order[np.diff(documents[order], axis=0, prepend=-1).any(axis=1)]
        samples, places = documents[distinct].T.copy()
        return Blanked(cast(TokenSource, store), Blank(samples, places, calls))

    return view.on(view.store.with_leaves(blanked))


def _hashed(numbers: Indices) -> str:
    return xxhash.xxh3_64_hexdigest(numbers.astype("<i8").tobytes())


def _by_expression(stores: dict[int, Source], expression: str) -> dict[int, Indices]:
    matches = {}
    for name, store in stores.items():
        if store.width is not None:
            raise UsageError(
                f"{store.path} holds rows, which have no columns, so name the documents to remove "
                "by their origins: [(file, line), ...]."
            )
        documents = matching(View(store), expression)
        matches[name] = np.stack([documents, np.zeros_like(documents)], axis=1)
    if not any(map(len, matches.values())):
        raise UsageError(f"No document matches {expression!r:.200}, so none would be removed.")
    return matches


def _checked_origins(given: object) -> dict[str, Indices]:
    """Return the distinct lines of each file, ascending."""
    advice = "without takes an expression or a list of (file, line), as origin() gives"
    if not isinstance(given, Iterable):
        raise UsageError(f"{advice}, not {given!r:.60}.")
    lines: dict[str, list[int]] = {}
    for origin in given:
        match origin:
            case [str() | os.PathLike() as file, line] if not isinstance(line, bool):
                lines.setdefault(os.fspath(file), []).append(min(integer("A line", line, 1), 2**62))
            case _:
                raise UsageError(f"{advice}, and {redact(repr(origin)):.60} is no such pair.")
    return {file: np.unique(some) for file, some in lines.items()}


def _by_origin(stores: dict[int, Source], origins: dict[str, Indices]) -> dict[int, Indices]:
    matches, missing = {}, dict(origins)
    for name, store in stores.items():
        # A store counts lines through all its inputs, end to end.
        files = [
            (file.path, first, origins[file.path][origins[file.path] <= file.lines] + first)
            for file, first in zip(store.inputs, store.lines.edges.tolist(), strict=False)
            if file.path in origins
        ]
        wanted = np.concatenate([np.zeros(0, np.int64), *(lines for _, _, lines in files)])
        matches[name], matched = find_lines(store, wanted)
        for file, first, lines in files:
            missing[file] = np.setdiff1d(missing[file], np.intersect1d(lines, matched) - first)
    if any(map(len, missing.values())):
        raise _unmatched(list(stores.values()), missing)
    return matches


def find_lines(store: Source, wanted: Indices) -> tuple[Indices, Indices]:
    """Return the documents that come from some lines, as [documents, 2], and the line of each."""
    documents, matched = [np.zeros((0, 2), np.int64)], [wanted[:0]]
    for samples, lines in all_origins(store, _shards_with(store, wanted)):
        hits = np.flatnonzero(np.isin(lines, wanted))
        documents.append(np.stack([samples[hits], hits - samples.searchsorted(samples[hits])], 1))
        matched.append(lines[hits])
    return np.concatenate(documents), np.concatenate(matched)


def all_origins(store: Source, shards: Iterable[int]) -> Iterator[Origins]:
    """Yield the origins of some shards' documents. No token is read."""
    edges = store.shards.edges.tolist()
    for shard in shards:
        for start in range(edges[shard], edges[shard + 1], _AT_ONCE):
            yield store.origins(start, min(start + _AT_ONCE, edges[shard + 1]))


def _shards_with(store: Source, wanted: Indices) -> list[int]:
    """Return the shards of the tasks that read some lines, so that the others stay unread."""
    if not len(wanted):
        return []
    first_lines = store.shards.edges[:-1]  # of a file that is its own origin
    if store.manifest:
        first_lines = np.array([shard.first_line for shard in store.manifest.shards])
    tasks = np.unique(first_lines)
    # A task's lines follow its `first_line`, up to that of the next task.
    reading = tasks[np.searchsorted(tasks, wanted) - 1]
    shards: list[int] = np.flatnonzero(np.isin(first_lines, reading)).tolist()
    return shards


def _unmatched(stores: list[Source], missing: dict[str, Indices]) -> UsageError:
    known = dict.fromkeys(file.path for store in stores for file in store.inputs)
    problems = []
    for file, lines in missing.items():
        if file not in known:
            # A path that is spelt from another folder is too unlike its input for `suggest`.
            namesakes = [one for one in known if os.path.basename(one) == os.path.basename(file)]
            hint = f" (did you mean {namesakes[0]}?)" if len(namesakes) == 1 else ""
            problems.append(f"{redact(file)} is not among the inputs{hint or suggest(file, known)}")
        else:
            problems += [
                f"{file}, line {line} made no document" for line in lines[:_SHOWN].tolist()
            ]
    count = sum(map(len, missing.values()))
    return UsageError(
        f"Nothing was removed, since {count:,} of the origins match no document: "
        f"{'; '.join(problems[:_SHOWN])}. Name files as origin() does. rejected() lists the "
        "records that were never stored."
    )


class Blanked(TokenWrapper):
    blank: Blank

    def __init__(self, child: TokenSource, blank: Blank) -> None:
        super().__init__(child)
        self.blank, self._shares_rows = blank, child.width is not None and child.layout.packable
        starts, lengths = child.spans(blank.samples)
        bounds = np.stack([starts[:, 0], starts[:, -1] + lengths[:, -1]], axis=1)
        if self._shares_rows:
            bounds = starts + self._bounds_in_rows()
        # In these parts, tokens are kept and blank in turn.
        self._turns = Partition(np.concatenate([[0], bounds.ravel(), [child.token_shards.total]]))
        if self._shares_rows and self.schema.images:  # if that must fail, then not during a run
            for row in np.unique(blank.samples).tolist():
                self.images(row)

    def read(self, indices: Indices, fields: Fields) -> Samples:
        samples, blank = self.child.read(indices, fields), self.blank.samples
        touched = blank.searchsorted(indices) < blank.searchsorted(indices, "right")
        if BLANK in fields.marks:
            samples.marks[BLANK] = touched.astype(np.int64)
        if not touched.any() and not fields.next_token:
            return samples
        if LABEL in fields.marks:
            samples.marks[LABEL][touched] = IGNORE
        if fields.images:
            for slot in np.flatnonzero(touched).tolist():
                samples.images[slot] = self._kept_images(int(indices[slot]), samples.images[slot])
        starts, sequences = self.spans(indices).starts, []
        for number, tokens in enumerate(samples.sequences):
            self._blank(tokens, starts[:, number])
            if self.layout.sequences[number].targets == "all":  # it has a length, and no mask
                tokens = tokens.runs(tokens.starts, tokens.lengths * ~touched)
            sequences.append(tokens)
        return samples._replace(sequences=tuple(sequences))

    def read_runs(self, runs: Runs, downloads: bool = True) -> Tokens:
        tokens = self.child.read_runs(runs, downloads)
        self._blank(tokens, runs.starts)
        return tokens

    def _blank(self, tokens: Tokens, starts: Indices) -> None:
        """Blank what is due of some sequences, which begin at these tokens of the store."""
        pieces = self._turns.cut(Runs(starts, tokens.lengths))
        if (pieces.parts % 2).any():
            blank = (pieces.parts % 2 == 1).repeat(pieces.lengths)
            tokens.ids[blank] = self.schema.pad_id
            tokens.flags[blank] &= START

    def _bounds_in_rows(self) -> Indices:
        """Return the first column of each blank document and the one after its last, as [n, 2]."""
        bounds = []
        for first in range(0, len(self.blank.samples), _ROWS_AT_ONCE):
            rows, places = (some[first : first + _ROWS_AT_ONCE] for some in self.blank[:2])
            [tokens] = self.child.read(rows, Fields()).sequences
            for flags, place in zip(np.split(tokens.flags, tokens.starts[1:]), places, strict=True):
                owners = _owners(flags)
                bounds.append(owners.searchsorted([place, place + 1]))
        return np.array(bounds)

    def _kept_images(self, row: int, images: tuple[bytes, ...]) -> tuple[bytes, ...]:
        if not images or not self._shares_rows:
            return ()
        [tokens] = self.child.read(np.array([row]), Fields()).sequences
        owners, places = _owners(tokens.flags), self.blank.places[self.blank.samples == row]
        slots = tokens.ids == self.schema.details["image_token_id"]
        blank_slots = np.isin(owners[slots], places)
        if blank_slots.all() or not blank_slots.any():
            return () if blank_slots.any() else images
        image_owners = _image_owners(slots, owners, len(images))
        if image_owners is None:
            raise UsageError(
                f"{self.path}, row {row}: cannot tell which of its images are those of the "
                "document to remove. Remove the row's other documents too, or prepare a store "
                "without --seq-len."
            )
        blank = np.isin(image_owners, places).tolist()
        return tuple(image for image, gone in zip(images, blank, strict=True) if not gone)


def _owners(flags: NDArray[np.uint8]) -> Indices:
    """Return for each token of a row its document's place in the row."""
    begins = (flags & START) != 0
    begins[:1] = False
    return np.cumsum(begins, dtype=np.int64)


def _image_owners(slots: Mask, owners: Indices, images: int) -> Indices | None:
    """Tell each image's document from the image tokens, since a row does not record it."""
    documents = np.unique(owners[slots])
    if len(documents) == images:
        return documents
    continued = np.append(False, slots[:-1] & (owners[:-1] == owners[1:]))
    firsts = np.flatnonzero(slots & ~continued)
    if len(firsts) == images:
        return owners[firsts]
    # Some images touch. They can be told apart if all may have the same number of slots.
    each, left_over = divmod(int(slots.sum()), images)
    slots_before = np.cumsum(slots)[firsts] - 1
    if each and not left_over and not (slots_before % each).any():
        return owners[slots][::each]
    return None
