"""One sample of a store, for a terminal, a notebook or the report."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from h5store.display.images import thumbnail
from h5store.display.markup import Html, table, tag
from h5store.display.runs import Decode, TokenRun, runs_of, sample_tokens
from h5store.display.text import harmless, places
from h5store.errors import UsageError
from h5store.format.layouts import Layout
from h5store.format.samples import LABEL, Fields, Samples
from h5store.format.schema import Schema
from h5store.hashing import Indices
from h5store.validation import checked_index

_MOST_CHARACTERS, _MOST_IMAGES, _MOST_DOCUMENTS = 20_000, 8, 12  # in HTML
_MOST_NUMBERS, _MOST_VALUE_CHARACTERS = 40, 500
_NOTEBOOK_STYLE = Html(
    "<style>.h5store small { display: block; opacity: .7 }"
    " .h5store pre { white-space: pre-wrap; max-height: 30rem; overflow: auto }"
    " .h5store mark { background: #3cb46e55; color: inherit; padding: 0 }"
    ' .h5store .start::before { content: "\\25B6"; color: #d9730d }'
    " .h5store .aside { opacity: .7; border: 1px dashed; margin: 0 .3em; padding: 0 .4em }"
    " .h5store td { text-align: left } .h5store img { height: 9rem }</style>"
)


class Showable(Protocol):
    """What it takes of a store to show a sample."""

    path: str
    schema: Schema
    layout: Layout
    width: tuple[int, ...] | None

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    def read(self, indices: Indices, fields: Fields) -> Samples: ...
    def origin(self, index: int) -> list[tuple[str, int]]: ...
    def images(self, index: int) -> list[bytes] | list[str]: ...
    def kept_columns(self, index: int) -> list[dict[str, Any]]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


@dataclass(frozen=True, repr=False)
class ShownSample:
    """Print it, or let a notebook display it."""

    path: str
    unit: str  # "row" or "document"
    number: int
    total: int
    origins: list[tuple[str, int]]
    sequences: dict[str, list[TokenRun]]
    images: list[bytes] | list[str]
    label: tuple[int, str] | None
    values: list[tuple[str, str]]  # its kept columns, or its fields where it has no tokens
    image_token: str
    needs_tokenizer: str  # where the text is ids, the name of the tokenizer to pass

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        parts = _NOTEBOOK_STYLE, tag("small", self._title), *self._html(None)
        return str(tag("div", *parts, kind="h5store tex2jax_ignore mathjax_ignore"))

    def text(self, color: bool = False) -> str:
        lines = [self._title, *(f"from {place}" for place in places(self.origins))]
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

    def article(self, image_dir: str | os.PathLike[str] | None) -> Html:
        """Return the sample as the report shows it."""
        title = tag("h3", f"{self.unit.capitalize()} {self.number:,}")
        return tag("article", title, *self._html(image_dir))

    @property
    def _title(self) -> str:
        return f"{self.path}, {self.unit} {self.number} of {self.total:,}"

    def _html(self, image_dir: str | os.PathLike[str] | None) -> Iterator[Html]:
        if self.origins:
            where = "; ".join(places(self.origins[:_MOST_DOCUMENTS]))
            if len(self.origins) > _MOST_DOCUMENTS:
                where += f" and {len(self.origins) - _MOST_DOCUMENTS:,} more"
            yield tag("small", where)
        for image in self.images[:_MOST_IMAGES]:
            yield thumbnail(image, image_dir)
        if len(self.images) > _MOST_IMAGES:
            yield _aside(f"{len(self.images) - _MOST_IMAGES:,} more images")
        for name, runs in self.sequences.items():
            if len(self.sequences) > 1:
                yield tag("small", name)
            # A browser drops a newline that directly follows <pre>.
            yield tag("pre", tag("span", *_marked_html(runs, self.image_token)))
        if self.label:
            yield tag("small", "class ", tag("mark", self.label[1]))
        if self.values:
            yield table((), self.values)


def show_sample(store: Showable, index: int, decode: Decode | None = None) -> ShownSample:
    """Read a sample. `decode` stands in for the store's own tokenizer."""
    number, schema = checked_index(index, len(store)), store.schema
    decode = decode or decoder_of(store)
    sample = store.read(np.array([number]), Fields(marks=(LABEL,) * store.layout.labelled))
    each = sample_tokens(sample, store.layout, store.width)
    sequences = {tokens.name: runs_of(tokens, decode) for tokens in each}
    label = None
    if store.layout.labelled:
        label_id = int(sample.marks[LABEL][0])
        label = label_id, class_name(schema, label_id)
    needs_tokenizer = ""
    if sequences and not decode:
        needs_tokenizer = schema.tokenizer.name if schema.tokenizer else "NAME"
    image_token_id = schema.details.get("image_token_id")
    return ShownSample(
        path=store.path,
        unit=schema.unit.removesuffix("s"),
        number=number,
        total=len(store),
        origins=store.origin(number),
        sequences=sequences,
        images=store.images(number),
        label=label,
        values=column_texts(store.kept_columns(number) if sequences else [store[number]]),
        image_token=decode([image_token_id]) if decode and image_token_id is not None else "",
        needs_tokenizer=needs_tokenizer,
    )


def decoder_of(store: Showable) -> Decode | None:
    try:
        store.decode([])
    except UsageError:
        return None
    return store.decode


def class_name(schema: Schema, label: int) -> str:
    return schema.class_names[label] if 0 <= label < len(schema.class_names) else str(label)


def column_texts(documents: Sequence[Mapping[str, Any]]) -> list[tuple[str, str]]:
    """Return each column's name, and as text its value in each of a sample's documents."""
    texts = []
    for name in documents[0] if documents else ():
        text = " | ".join(_value_text(values[name]) for values in documents[:_MOST_DOCUMENTS])
        if len(documents) > _MOST_DOCUMENTS:
            text += f" and {len(documents) - _MOST_DOCUMENTS:,} more"
        texts.append((name, text))
    return texts


def _value_text(value: Any) -> str:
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


def _marked_html(runs: list[TokenRun], image_token: str) -> Iterator[Html]:
    room, hidden = _MOST_CHARACTERS, 0
    for run in runs:
        text = run.text[:room]
        room -= len(text)
        hidden += len(run.text) - len(text)
        if not text:
            continue
        if run.starts_document:
            yield tag("span", kind="start")
        yield tag("mark" if run.kind == "target" else "span", *_folded(text, image_token))
    if hidden:
        yield _aside(f"{hidden:,} more characters")
    if runs and runs[-1].kind == "padding":
        yield _aside(f"{runs[-1].tokens:,} padding")


def _folded(text: str, image_token: str) -> list[str]:
    """Put a count in place of each long run of image tokens."""
    if not image_token:
        return [text]
    pieces = re.split(f"((?:{re.escape(image_token)}){{4,}})", text)
    pieces[1::2] = [
        _aside(f"{image_token} × {len(run) // len(image_token):,}") for run in pieces[1::2]
    ]
    return pieces


def _aside(text: str) -> Html:
    return tag("span", text, kind="aside")
