"""One sample of a store, for a terminal, a notebook or the report."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, Protocol

import numpy as np

from h5store.core.runs import Array, Mask
from h5store.core.samples import LABEL, START, TARGET, Fields, Samples, Values
from h5store.core.schema import Json, Layout, Schema
from h5store.display.html import render, thumbnail
from h5store.display.text import harmless, places
from h5store.errors import UsageError
from h5store.hashing import Indices
from h5store.validation import checked_index

_MOST_CHARACTERS, _MOST_IMAGES, _MOST_DOCUMENTS = 20_000, 8, 12  # in HTML
_MOST_NUMBERS, _MOST_VALUE_CHARACTERS = 40, 500

Decode = Callable[[Sequence[int]], str]


class TokenRun(NamedTuple):
    """Neighbouring tokens of one kind."""

    kind: Literal["context", "target", "padding"]
    text: str
    tokens: int
    starts_document: bool


class RecordTokens(NamedTuple):
    """One sequence of one sample, without its padding."""

    name: str
    ids: Array
    targets: Mask
    starts: Mask  # where documents start
    padding: int


def sample_tokens(
    sample: Samples, layout: Layout, width: Sequence[int] | None
) -> list[RecordTokens]:
    """Return each token sequence of a single sample. A target is shown as its label."""
    sequences = []
    for number, (prefix, kind) in enumerate(layout.sequences):
        ids, flags, _ = sample.sequences[number]
        targets = (flags & TARGET) != 0 if kind == "masked" else np.full(len(ids), kind == "all")
        if sample.labels:
            ids = np.where(targets, sample.labels[number], ids)
        starts = ((flags & START) != 0) & layout.packable
        padding = max(0, width[number] - len(ids)) if width else 0
        sequences.append(RecordTokens(prefix.rstrip("_") or "input", ids, targets, starts, padding))
    return sequences


def runs_of(tokens: RecordTokens, decode: Decode | None) -> list[TokenRun]:
    """Cut a sequence where its targets or documents change. With no `decode`, the text is ids."""
    changes = tokens.starts.copy()
    changes[:1] = True
    changes[1:] |= tokens.targets[1:] != tokens.targets[:-1]
    runs = []
    for start, stop in pairwise([*np.flatnonzero(changes).tolist(), len(changes)]):
        text = _decoded(decode or _as_numbers, tokens.ids, start, stop)
        kind: Literal["target", "context"] = "target" if tokens.targets[start] else "context"
        runs.append(TokenRun(kind, text, stop - start, bool(tokens.starts[start])))
    if tokens.padding:
        runs.append(TokenRun("padding", "", tokens.padding, False))
    return runs


def _as_numbers(ids: Sequence[int]) -> str:
    return "".join(f"{token} " for token in ids)


def _decoded(decode: Decode, ids: Array, start: int, stop: int) -> str:
    """Decode with the tokens before, since many tokenizers drop a space at the start."""
    context = max(0, start - 4)
    before, whole = decode(ids[context:start].tolist()), decode(ids[context:stop].tolist())
    return whole[len(before) :] if whole.startswith(before) else decode(ids[start:stop].tolist())


class Showable(Protocol):
    """What it takes of a store to show a sample."""

    path: str
    schema: Schema
    layout: Layout
    width: tuple[int, ...] | None

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Values: ...
    def read(self, indices: Indices, fields: Fields) -> Samples: ...
    def origin(self, index: int) -> list[tuple[str, int]]: ...
    def images(self, index: int) -> list[bytes] | list[str]: ...
    def kept_columns(self, index: int) -> list[Values]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class ShownSample:
    """Print it, or let a notebook display it."""

    def __init__(self, store: Showable, index: int, decode: Decode | None = None) -> None:
        """Read a sample. `decode` stands in for the store's own tokenizer."""
        number, schema = checked_index(index, len(store)), store.schema
        self.number, self.unit = number, schema.unit.removesuffix("s")  # "row" or "document"
        self.title = f"{store.path}, {self.unit} {number} of {len(store):,}"
        decode = decode or decoder_of(store)
        sample = store.read(np.array([number]), Fields(marks=(LABEL,) * store.layout.labelled))
        each = sample_tokens(sample, store.layout, store.width)
        self.sequences = {tokens.name: runs_of(tokens, decode) for tokens in each}
        self.origins, self.images = store.origin(number), store.images(number)
        # Its kept columns, or its fields where it has no tokens
        self.values = column_texts(store.kept_columns(number) if each else [store[number]])
        self.label = None
        if store.layout.labelled:
            label_id = int(sample.marks[LABEL][0])
            self.label = label_id, class_name(schema, label_id)
        self.needs_tokenizer = ""  # where the text is ids, the name of the tokenizer to pass
        if each and not decode:
            self.needs_tokenizer = schema.tokenizer.name if schema.tokenizer else "NAME"
        image_id = schema.details.get("image_token_id")
        self.image_token = decode([image_id]) if decode and image_id is not None else ""

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return str(self.html(None, notebook=True))

    def text(self, color: bool = False) -> str:
        lines = [self.title, *(f"from {place}" for place in places(self.origins))]
        if self.sequences:
            lines.append("⟦targets⟧ are in brackets, and ▶ starts a document")
        if self.needs_tokenizer:
            lines.append(f"these are ids; for the text, pass --tokenizer {self.needs_tokenizer}")
        lines = [harmless(line) for line in lines]
        for name, runs in self.sequences.items():
            lines.append(f"\n{name}:" if len(self.sequences) > 1 else "")
            lines.append("".join(marked_text(run, color) for run in runs))
        facts = []
        if self.label:
            facts.append(f"label {self.label[0]}: {self.label[1]}")
        for image in self.images:
            facts.append(f"image: {image if isinstance(image, str) else f'{len(image):,} bytes'}")
        facts += [f"{name}: {value}" for name, value in self.values]
        if self.sequences and (self.label or self.values):
            lines.append("")
        return "\n".join([*lines, *map(harmless, facts)])

    def html(self, image_dir: str | os.PathLike[str] | None, notebook: bool = False) -> str:
        origins = "; ".join(places(self.origins[:_MOST_DOCUMENTS]))
        return render(
            "sample.html",
            sample=self,
            notebook=notebook,
            origins=origins + _and_more(len(self.origins)),
            thumbnails=[thumbnail(image, image_dir) for image in self.images[:_MOST_IMAGES]],
            sequences={
                name: _spans(runs, self.image_token) for name, runs in self.sequences.items()
            },
        )


def decoder_of(store: Showable) -> Decode | None:
    try:
        store.decode([])
    except UsageError:
        return None
    return store.decode


def class_name(schema: Schema, label: int) -> str:
    return schema.class_names[label] if 0 <= label < len(schema.class_names) else str(label)


def column_texts(documents: Sequence[Json]) -> list[tuple[str, str]]:
    """Return each column's name, and as text its value in each of a sample's documents."""
    texts = []
    for name in documents[0] if documents else ():
        text = " | ".join(_value_text(values[name]) for values in documents[:_MOST_DOCUMENTS])
        texts.append((name, text + _and_more(len(documents))))
    return texts


def _and_more(documents: int) -> str:
    return f" and {documents - _MOST_DOCUMENTS:,} more" if documents > _MOST_DOCUMENTS else ""


def _value_text(value: object) -> str:
    if value is None:
        return "null"
    if not isinstance(value, str):
        return np.array2string(np.asarray(value), threshold=_MOST_NUMBERS)
    # In quotes and on one line, a string cannot pass for another column.
    quoted = json.dumps(value[:_MOST_VALUE_CHARACTERS], ensure_ascii=False)
    return f"{quoted}…" if len(value) > _MOST_VALUE_CHARACTERS else quoted


def marked_text(run: TokenRun, color: bool) -> str:
    def styled(text: str, code: int) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if color else text

    if run.kind == "padding":
        return styled(f"… {run.tokens:,} tokens of padding", 2)
    text = harmless(run.text)
    for mark in "⟦⟧▶":  # only the marks themselves may look like marks
        text = text.replace(mark, ascii(mark)[1:-1])
    start = styled("▶", 33) if run.starts_document else ""
    return start + (styled(f"⟦{text}⟧", 32) if run.kind == "target" else text)


def _spans(runs: list[TokenRun], image_token: str) -> Iterator[tuple[str, str]]:
    """Yield the class and the text of each part. A count stands for a long run of image tokens."""
    room, hidden = _MOST_CHARACTERS, 0
    for run in runs:
        text = run.text[:room]
        room -= len(text)
        hidden += len(run.text) - len(text)
        if text and run.starts_document:
            yield "start", ""
        parts = re.split(f"((?:{re.escape(image_token)}){{4,}})", text) if image_token else [text]
        for number, part in enumerate(parts):
            if number % 2:
                yield "aside", f"{image_token} × {len(part) // len(image_token):,}"
            elif part:
                yield run.kind, part
    if hidden:
        yield "aside", f"{hidden:,} more characters"
    if runs and runs[-1].kind == "padding":
        yield "aside", f"{runs[-1].tokens:,} padding"
