"""What a record becomes before it is tokenized, and what it takes to get there."""

from dataclasses import dataclass, field
from typing import NamedTuple

from h5store.errors import RecordError
from h5store.hashing import Indices
from h5store.preprocess import chat
from h5store.preprocess.keys import KeyRules
from h5store.preprocess.records.classes import Classes
from h5store.preprocess.records.images import Images
from h5store.preprocess.tokenize.encoding import Encoder, Text


class Example(NamedTuple):
    """One sample to be. `content` is what it says, whichever tokenizer or template is used."""

    texts: tuple[Text, ...]
    content: object
    label: int = 0
    notes: tuple[str, ...] = ()
    images: tuple[bytes, ...] = ()
    slots: int = 0  # the image tokens in its text
    places: Indices | None = None  # of its tokens among a tokenized record's ids, if not all


class Dropped(RecordError):
    """A record with nothing to train on. It is counted and listed, and never stops a run."""


class UnclearKey(RecordError):
    """Something that the user must decide. It stops a run even with `--on-error skip`."""


def located(place: str, error: RecordError) -> str:
    """Return an error as a sentence. One of several lines ends with flags, so it gets no stop."""
    text = f"{place}: {error}"
    return text if "\n  --" in text else f"{text.rstrip('.')}."


@dataclass(frozen=True)
class Context:
    encoder: Encoder
    template: chat.Template | None
    classes: Classes
    per_turn: bool
    images: Images | None
    rules: KeyRules = field(default_factory=KeyRules)
    single_bos_eos: bool = False
    trains_prompts: bool = False  # --train-on all


def with_images(example: Example, given: list[object], context: Context) -> Example:
    """Give each image its slots in every text of an example."""
    if not context.images:
        if given:
            raise unexpected_image()
        return example
    attached = [context.images.attach(text, given) for text in example.texts]
    _, stored, slots = attached[0]
    return example._replace(texts=tuple(one[0] for one in attached), images=stored, slots=slots)


def unexpected_image() -> RecordError:
    message = "it has an image, and the first records have none; pass --image-dir"
    return RecordError(message, "unexpected image")


def size_of(example: Example) -> int:
    """Return about how much memory an example holds, and check that its text is Unicode."""
    size = sum(map(len, example.images)) // 32 if example.images else 0
    for sequence in example.texts:
        text = sequence.text
        if not isinstance(text, str):
            text = text.ids
        elif not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                message = f"the text holds a lone surrogate, {text[error.start]!a}"
                raise RecordError(message, "lone surrogate") from None
        size += len(text)
    return size
