"""What truncation must respect: facts about a whole store, and the marks of each document."""

from collections.abc import Mapping

import pydantic
from pydantic import NonNegativeInt as Count

from h5store.core.runs import Array
from h5store.core.schema import LAYOUTS, Json, Model, Schema
from h5store.errors import StoreError

Marks = Mapping[str, Array]

DETAIL = "truncation"  # the key of the rules in a document store's `Schema.details`

WRAPPED = "wrapped"  # 1 if the tokenizer's special tokens were put around it, unlike a chat
SEAM = "seam"  # the tokens in the first text of a pair
IMAGE_END = "image_end"  # the tokens up to and with its last image token
FIRST_TARGET = "first_target"  # after a sequence's prefix: the place of its first target past 0
FIRST_DIFFERENCE = "first_difference"  # the tokens that both sides of a preference begin with


class Rules(Model, frozen=True):
    """The defaults describe plain text with nothing to keep, such as another program's tokens."""

    splittable: bool = True
    supervised: bool = False  # only some tokens are targets
    keeps_end: bool = False  # the tokenizer truncates on the left
    # For each sequence: the special tokens before its text, after it, and the EOS added to those.
    special: tuple[tuple[Count, Count, Count], ...] = ()
    # The special tokens before, between and after two texts that make one sequence.
    pair: tuple[Count, Count, Count] | None = None

    def around(self, sequence: int) -> tuple[int, int, int]:
        return self.special[sequence] if sequence < len(self.special) else (0, 0, 0)

    def marks(self, layout: str, images: bool) -> list[str]:
        """Return the names of the marks that each document has, beside its line and label."""
        names = [SEAM if self.pair else WRAPPED]
        if images:
            names.append(IMAGE_END)
        if self.supervised:
            names += [prefix + FIRST_TARGET for prefix in LAYOUTS[layout].prefixes]
        if LAYOUTS[layout].paired:
            names.append(FIRST_DIFFERENCE)
        return names

    def details(self) -> Json:
        """Return the entry for `Schema.details`."""
        return {DETAIL: self.model_dump(mode="json")}


def rules_of(schema: Schema) -> Rules:
    """Return the rules that a document store records."""
    if DETAIL not in schema.details:
        return Rules(splittable=LAYOUTS[schema.layout].packable)
    try:
        return Rules.model_validate(schema.details[DETAIL])
    except pydantic.ValidationError:
        raise StoreError(
            f"The store's details.{DETAIL} is not understood: {schema.details[DETAIL]!r:.200}. "
            "Upgrade h5store, or prepare the store again."
        ) from None
