"""The kinds of samples. Code asks a layout what it needs to know, and never tests its name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from h5store.format.schema import Field, Schema


class TokenSequence(NamedTuple):
    """One run of tokens in a sample. The names of its fields start with `prefix`."""

    prefix: str
    # Which of its tokens are trained on: those of its loss mask, all, or none (it is only read).
    targets: Literal["masked", "all", "none"]


@dataclass(frozen=True)
class Layout:
    """The token sequences of one kind of sample, and what they mean."""

    name: str
    sequences: tuple[TokenSequence, ...] = ()
    packable: bool = False  # a row may hold several documents, and marks where each starts
    labelled: bool = False  # a sample has a class
    paired: bool = False  # its sequences are two answers to compare
    open_ended: bool = False  # a model is to continue it, so nothing may end it or cut its end
    documents_only: bool = False  # a row store cannot hold it
    styles: tuple[str, ...] = ("hf",)  # that its batches can have

    @cached_property
    def prefixes(self) -> tuple[str, ...]:
        return tuple(sequence.prefix for sequence in self.sequences)

    @property
    def next_token(self) -> bool:
        """Whether a model learns each sequence by predicting the tokens of its loss mask."""
        return {sequence.targets for sequence in self.sequences} == {"masked"}

    @property
    def has_target_sequence(self) -> bool:
        """Whether one sequence is what a decoder learns to write, with a length of its own."""
        return any(sequence.targets == "all" for sequence in self.sequences)

    def fields(
        self, dtype: str, widths: Sequence[int], token_types: bool = False
    ) -> tuple[Field, ...]:
        """Return the fields of a record whose sequences have these widths."""
        fields = []
        for (prefix, targets), width in zip(self.sequences, widths, strict=True):
            fields.append(Field(name=f"{prefix}input_ids", dtype=dtype, shape=(width,)))
            if targets == "masked":
                fields.append(Field(name=f"{prefix}loss_mask", dtype="bits", shape=(width,)))
            if self.packable:
                fields.append(Field(name="doc_start", dtype="bits", shape=(width,)))
            if token_types:
                fields.append(Field(name="token_type_ids", dtype="bits", shape=(width,)))
            fields.append(Field(name=f"{prefix}length", dtype="uint32"))
        if self.labelled:
            fields.append(Field(name="label", dtype="int32"))
        return tuple(fields)

    def fits(self, schema: Schema) -> bool:
        """Say whether a schema has all the fields that this layout reads."""
        if not self.sequences:
            return True
        shaped = {field.name for field in schema.fields if field.shape}
        if not all(f"{prefix}input_ids" in shaped for prefix in self.prefixes):
            return False
        needed = self.fields(self.id_fields(schema)[0].dtype, self.widths(schema))
        return set(needed) <= set(schema.fields)

    def id_fields(self, schema: Schema) -> tuple[Field, ...]:
        """Return the field that holds the ids of each sequence."""
        by_name = {field.name: field for field in schema.fields}
        return tuple(by_name[f"{prefix}input_ids"] for prefix in self.prefixes)

    def widths(self, schema: Schema) -> tuple[int, ...]:
        """Return how many tokens each sequence has room for. Empty if the records hold none."""
        return tuple(field.shape[0] for field in self.id_fields(schema))


_NEXT_TOKEN_STYLES = "hf", "shifted"

TEXT = Layout(
    "text", (TokenSequence("", "masked"),), packable=True, styles=(*_NEXT_TOKEN_STYLES, "mlm")
)
PREFERENCE = Layout(
    "preference",
    (TokenSequence("chosen_", "masked"), TokenSequence("rejected_", "masked")),
    paired=True,
    styles=_NEXT_TOKEN_STYLES,
)
CLASSIFICATION = Layout("classification", (TokenSequence("", "none"),), labelled=True)
SEQ2SEQ = Layout("seq2seq", (TokenSequence("", "none"), TokenSequence("target_", "all")))
PROMPT = Layout("prompt", (TokenSequence("", "none"),), open_ended=True, documents_only=True)
UNPAIRED = Layout("unpaired", (TokenSequence("", "masked"),), labelled=True, documents_only=True)
CUSTOM = Layout("custom")
MODEL_ZOO = Layout("modelzoo", styles=())  # as it is stored. `open` finds its tokens.

LAYOUTS = {
    layout.name: layout
    for layout in (TEXT, PREFERENCE, CLASSIFICATION, SEQ2SEQ, PROMPT, UNPAIRED, CUSTOM, MODEL_ZOO)
}


def layout_of(schema: Schema) -> Layout:
    return LAYOUTS[schema.layout]
