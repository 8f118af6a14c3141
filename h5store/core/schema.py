"""What a store's samples hold: its fields, its tokenizer, and its layout.

Code asks a layout what it needs to know, and never tests its name.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic

from h5store.core.runs import Array

Arrays = dict[str, Array]
Json = dict[str, Any]  # an object of plain data

NUMBER_TYPES = r"bool|u?int(8|16|32|64)|float(16|32|64)"
IGNORE = -100  # the label that torch's cross entropy leaves out
ATTACHED = "attached"  # the field that holds (offset, size, hash) of a row's images


class Model(pydantic.BaseModel, frozen=True, extra="forbid"):
    pass


class Field(Model, frozen=True):
    name: Annotated[str, pydantic.Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
    dtype: Annotated[str, pydantic.Field(pattern=f"^(bits|{NUMBER_TYPES})$")]
    shape: tuple[pydantic.PositiveInt, ...] = ()

    @property
    def stored(self) -> tuple[str, np.dtype[np.generic], tuple[int, ...]]:
        if self.dtype == "bits":
            return self.name, np.dtype("u1"), (*self.shape[:-1], -(-self.shape[-1] // 8))
        return self.name, np.dtype(self.dtype).newbyteorder("<"), self.shape


ATTACHED_FIELD = Field(name=ATTACHED, dtype="uint64", shape=(3,))


class TokenizerInfo(Model, frozen=True):
    name: str
    fingerprint: str  # of its rules; empty where a foreign store does not say
    vocab_size: int
    pad_id: int
    eos_id: int | None = None
    mask_id: int | None = None
    special_ids: tuple[int, ...] = ()


class ColumnInfo(Model, frozen=True):
    """A kept column. `shape` is that of one value: a document's, or one of its tokens'."""

    name: str
    kind: Literal["number", "string", "token", "ragged"]
    # Empty for strings, and for a column that has only nulls, whose kind is `number`.
    dtype: Annotated[str, pydantic.Field(pattern=f"^({NUMBER_TYPES})?$")] = ""
    shape: tuple[pydantic.PositiveInt, ...] = ()
    large: bool = False  # it holds whole numbers that a float would round

    @pydantic.model_serializer(mode="wrap")
    def _large_only_if_true(self, dump: pydantic.SerializerFunctionWrapHandler) -> Json:
        return {key: value for key, value in dump(self).items() if key != "large" or value}

    @property
    def only_nulls(self) -> bool:
        return self.kind == "number" and not self.dtype

    def describe(self) -> str:
        """Say what its values are, for messages."""
        if self.kind == "string":
            return "strings"
        if self.only_nulls:
            return "only nulls"
        value = f"{self.dtype}{list(self.shape)}" if self.shape else self.dtype
        kinds = {"number": value, "token": f"{value} for each token", "ragged": f"lists of {value}"}
        return kinds[self.kind]


class Schema(Model, frozen=True):
    layout: str  # a name in `LAYOUTS`
    fields: tuple[Field, ...]
    tokenizer: TokenizerInfo | None = None
    packing: Literal["concat", "best-fit", "none"] = "none"
    class_names: tuple[str, ...] = ()
    images: Literal["embedded", "paths"] | None = None
    details: Json = {}  # what else one layout needs to make its batches
    # What a sample is. Documents have any length, so their token fields have the width 1.
    unit: Literal["rows", "documents"] = "rows"

    @property
    def dtype(self) -> np.dtype[np.void]:
        return np.dtype([*(field.stored for field in self.fields), ("checksum", "<u8")])

    @property
    def pad_id(self) -> int:
        """Another program's files may name no tokenizer. The last of their rows is padded too."""
        return self.tokenizer.pad_id if self.tokenizer else 0

    def with_widths(self, widths: Sequence[int]) -> "Schema":
        """Return the schema of rows in which each token sequence has the given width."""
        prefixes = [f.name.removesuffix("input_ids") for f in self.fields if _holds_ids(f)]
        width_of = dict(zip(prefixes, widths, strict=True))
        fields = []
        for field in self.fields:
            if field.dtype == "bits" or _holds_ids(field):
                prefix = max((p for p in prefixes if field.name.startswith(p)), key=len)
                field = field.model_copy(update={"shape": (width_of[prefix],)})
            fields.append(field)
        return self.model_copy(update={"fields": tuple(fields), "unit": "rows"})

    def tokenizer_difference(self, other: "Schema") -> str:
        """Say how the tokenizers differ, or return "" if they are not known to."""
        mine, theirs = self.tokenizer, other.tokenizer
        if not (mine and theirs):
            return ""
        known = mine.fingerprint and theirs.fingerprint
        if mine.fingerprint == theirs.fingerprint if known else mine.name == theirs.name:
            return ""
        names = (f"{t.name} ({t.fingerprint or 'by name'})" for t in (mine, theirs))
        hint = " (to use one store's for another, pass that store as --tokenizer)"
        return f"the tokenizers are {' and '.join(names)}{hint}"

    def differences(self, other: "Schema") -> list[str]:
        """Say why batches could not hold rows of both stores."""
        differences = list(filter(None, [self.tokenizer_difference(other)]))
        if self.unit != other.unit:
            differences.append(
                f"one holds {self.unit} and the other {other.unit} (pack the documents)"
            )
        elif self.layout != other.layout:
            differences.append(f"the layouts are {self.layout} and {other.layout}")
        elif self._shapes() != other._shapes():
            differences.append(f"the fields are {self._shapes()} and {other._shapes()}")
        if self.class_names != other.class_names:
            differences.append(f"the classes are {self.class_names} and {other.class_names}")
        return differences

    def _shapes(self) -> str:
        return ", ".join(f"{f.name}{list(f.shape)}" for f in self.fields if f.name != ATTACHED)


def _holds_ids(field: Field) -> bool:
    return field.name.endswith("input_ids")


def id_dtype(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 2**16 else "uint32"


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
