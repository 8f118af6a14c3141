"""A store in which some documents are blank: their ids are padding, and none is a target.

Nothing moves, so the fingerprint stays, and a run resumes with every other token in its place.
"""

import numpy as np
from numpy.typing import NDArray

from h5store.errors import UsageError
from h5store.format.runs import Partition, Runs
from h5store.format.samples import BLANK, LABEL, Fields, Samples
from h5store.format.schema import IGNORE
from h5store.format.tokens import START, Tokens
from h5store.hashing import Indices
from h5store.source import Blank, TokenSource, TokenWrapper

_ROWS_AT_ONCE = 256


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
        for slot in np.flatnonzero(touched).tolist() if fields.images else ():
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
    return begins.cumsum(dtype=np.int64)


def _image_owners(slots: NDArray[np.bool_], owners: Indices, images: int) -> Indices | None:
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
