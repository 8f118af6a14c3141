"""The choices that turn documents into rows, and what truncation must respect."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, cast, get_args

import pydantic
from pydantic import NonNegativeInt as Count

from h5store.core.runs import Array
from h5store.core.schema import LAYOUTS, Json, Model, Schema
from h5store.errors import StoreError, UsageError

Marks = Mapping[str, Array]

DETAIL = "truncation"  # the key of the rules in a document store's `Schema.details`

WRAPPED = "wrapped"  # 1 if the tokenizer's special tokens were put around it, unlike a chat
SEAM = "seam"  # the tokens in the first text of a pair
IMAGE_END = "image_end"  # the tokens up to and with its last image token
FIRST_TARGET = "first_target"  # after a sequence's prefix: the place of its first target past 0
FIRST_DIFFERENCE = "first_difference"  # the tokens that both sides of a preference begin with
Packing = Literal["concat", "best-fit", "none"]
Overlong = Literal["split", "truncate", "drop"]
PACKINGS: tuple[Packing, ...] = get_args(Packing)
LONGEST_ROW = 1 << 26
_NO_LIMIT = 1 << 62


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


@dataclass(frozen=True)
class Fit:
    """How documents are made to fit rows."""

    layout: str
    rules: Rules
    widths: tuple[int, ...]  # of each sequence
    packing: Packing
    overlong: Overlong
    # Nobody chose `overlong`, and no default is safe: a document longer than a row is an error.
    refuses_long: bool = False

    def advice_on_long(self, flags: bool = False) -> str:
        """Say what to pass where `refuses_long` meets a long document."""
        names = ["--seq-len", "--target-seq-len"] if flags else ["seq_len", "target_seq_len"]
        has_target = LAYOUTS[self.layout].has_target_sequence
        advice = f"Raise {' or '.join(names) if has_target else names[0]}, or pass "
        advice += f"{spelled('overlong', 'drop', flags=flags)} to leave such documents out"
        if not LAYOUTS[self.layout].open_ended:
            advice += f", or {spelled('overlong', 'truncate', flags=flags)} to keep their starts"
        return advice

    @staticmethod
    def unlimited(layout: str, rules: Rules) -> "Fit":
        """Return the fit that keeps documents whole, and drops only those that teach nothing."""
        return Fit(layout, rules, (_NO_LIMIT,) * len(LAYOUTS[layout].sequences), "none", "drop")


def choose_fit(
    layout: str,
    rules: Rules,
    seq_len: int,
    packing: str | None = None,
    overlong: str | None = None,
    target_seq_len: int | None = None,
    *,
    title: str | None = None,
    flags: bool = False,
) -> Fit:
    """Fill in the defaults for this kind of document, and refuse what would spoil it.

    In errors, `title` names the documents, and `flags` spells options as the command does.
    """
    option = partial(spelled, flags=flags)
    for name, value, known in [("packing", packing, Packing), ("overlong", overlong, Overlong)]:
        if value is not None and value not in get_args(known):
            raise UsageError(f"Pass {option(name, *get_args(known))}, not {value!r:.60}.")
    kind = LAYOUTS[layout]
    if title is None:
        title = "prompts and replies" if kind.packable and rules.supervised else f"{layout} data"
    packing = packing or ("concat" if rules.splittable else "none")
    default = _default_overlong(layout, rules)
    refuses_long = overlong is None and default == "drop"
    overlong = overlong or default

    if not kind.packable and packing != "none":
        raise UsageError(f"A row holds one record of {title}, so leave {option('packing')} out.")
    if not rules.splittable and packing == "concat":
        raise UsageError(
            f"{option('packing', 'concat')} would cut {title} into fragments. "
            f"Use {option('packing', 'best-fit')}."
        )
    if not rules.splittable and overlong == "split":
        raise UsageError(
            f"{option('overlong', 'split')} would cut {title} into fragments. "
            f"Use {option('overlong', 'truncate', 'drop')}."
        )
    if LAYOUTS[layout].open_ended and overlong != "drop":
        raise UsageError(
            f"A prompt that has lost its end asks nothing. Use {option('overlong', 'drop')}."
        )
    if target_seq_len and not kind.has_target_sequence:
        raise UsageError(f"{option('target_seq_len')} is for seq2seq, and these are {title}.")
    widths = (seq_len, target_seq_len or seq_len)[: len(kind.sequences)]
    for sequence, width in enumerate(widths):
        added = sum(rules.pair or rules.around(sequence)[:2])
        if width <= added:
            raise UsageError(
                f"The tokenizer adds {added} special tokens, which fill a row of {width}."
            )
    return Fit(
        layout, rules, widths, cast(Packing, packing), cast(Overlong, overlong), refuses_long
    )


def _default_overlong(layout: str, rules: Rules) -> Overlong:
    if rules.splittable:
        return "split"
    has_a_class = LAYOUTS[layout].labelled and not rules.supervised
    return "truncate" if has_a_class else "drop"


def spelled(name: str, *values: str, flags: bool) -> str:
    """Write an option and its values as the command takes them, or as Python does."""
    if flags:
        return f"--{name.replace('_', '-')} {' or '.join(values)}".strip()
    return f"{name}={' or '.join(map(repr, values))}"
