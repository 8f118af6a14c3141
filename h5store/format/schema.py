"""What a store's records hold: its layout, its fields and the tokenizer behind its ids."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from h5store.format.runs import Array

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
    layout: str  # a name in `layouts.LAYOUTS`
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

    def differences(self, other: "Schema") -> list[str]:
        """Say why batches could not hold rows of both stores."""
        differences = []
        mine, theirs = self.tokenizer, other.tokenizer
        if mine and theirs:
            known = mine.fingerprint and theirs.fingerprint
            if mine.fingerprint != theirs.fingerprint if known else mine.name != theirs.name:
                names = (f"{t.name} ({t.fingerprint or 'by name'})" for t in (mine, theirs))
                hint = " (to use one store's for another, pass that store as --tokenizer)"
                differences.append(f"the tokenizers are {' and '.join(names)}{hint}")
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
