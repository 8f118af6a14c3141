"""Tell plain metadata from a key that may decide what is trained on.

Columns, turns and content parts all ask here about the keys that they do not understand, and
`--ignore-keys` and `--key-meanings` answer for all three.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

# What `--key-meanings` can say of a key.
MEANINGS = (
    "ignore",  # as --ignore-keys
    "train",  # true or 1 where a record, turn, part or token is a target
    "skip",  # the opposite
    "context",  # text for the prompt
    "options",  # the answers to choose from, for the prompt
    "reasoning",
    "system",
    "tools",
    "documents",
    "variable",  # a variable of the chat template, under the key's own name
    "variables",  # an object of such variables
)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
_SENTENCE = re.compile(r"(\s[a-z]\S*( \S+)?|(\s\S+){3})\.$|(\s\S*!|[?。？！؟।])$|\S\s*\n\s*\S")
_LETTERED = re.compile(r"\(?A[.):] .+ \(?B[.):] ", re.IGNORECASE)  # options in one line
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]")  # scripts that put no spaces between words
_WORDS_OF_PROSE, _CHARACTERS_OF_PROSE = 8, 16


def folded(name: object) -> str:
    """Return a key's name without the letter case and the spaces around it."""
    return str(name).strip().lower()


@functools.lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """Split `lossMask`, `loss-mask` and `LOSS_MASK` alike."""
    return tuple(word.lower() for word in _WORD.findall(name))


@functools.lru_cache(maxsize=4096)
def snake_case(name: object) -> str:
    return "_".join(words(str(name)))


def is_empty(value: object) -> bool:
    """Say whether a value holds nothing, as the cells that pad a table do."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")
    if isinstance(value, float):
        return value != value  # NaN
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_empty, value))
    return value is None


def texts_in(value: object) -> Iterator[str]:
    """Yield every string within a value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for inner in value if isinstance(value, list | tuple) else value.values():
            yield from texts_in(inner)


def is_prose(text: str) -> bool:
    """Tell a sentence from a short label, a name, a date or a URL."""
    text = text.strip()
    is_long = len(text.split(None, _WORDS_OF_PROSE)) >= _WORDS_OF_PROSE
    if is_long or _SENTENCE.search(text[-200:]) or _LETTERED.match(text):
        return True
    return not text.isascii() and len(_UNSPACED.findall(text)) >= _CHARACTERS_OF_PROSE


@dataclass(frozen=True)
class KeyRules:
    """What the user has said of keys, by their folded names."""

    ignored: frozenset[str] = frozenset()
    meanings: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def of(ignore_keys: Iterable[str] | None, key_meanings: Mapping[str, str] | None) -> "KeyRules":
        meanings = {folded(name): meaning for name, meaning in (key_meanings or {}).items()}
        ignored = {name for name, meaning in meanings.items() if meaning == "ignore"}
        used = {name: meaning for name, meaning in meanings.items() if name not in ignored}
        return KeyRules(frozenset(map(folded, ignore_keys or ())) | ignored, used)
