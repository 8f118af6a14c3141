"""Load a tokenizer by name or from a store, and say what a store records of it."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from xxhash import xxh3_64_hexdigest

from h5store.core.schema import TokenizerInfo, layout_of
from h5store.errors import StoreError, UsageError, first_line
from h5store.format.manifest import NAME, TOKENIZER
from h5store.hashing import digest
from h5store.source import Source
from h5store.storage.folder import Folder
from h5store.storage.publish import read_manifest

BYTES = "bytes"  # the built-in tokenizer: UTF-8 bytes, and this id for EOS and padding
BYTES_EOS, BYTES_EOS_TEXT = 256, "<eos>"

# Part of every tokenizer's fingerprint, so it never changes.
PROBE = (
    "The 12345 cats' owner isn't here;  I'LL pay $3.50.\n\n\tdef f(x):\r\n        return x**2 \n",
    " naïve cafe\u0301 ǅ ﬁ ½ 東京タワー 한국어 Привет مرحبا हिन्दी 👩\u200d🔬\u00a0end\u2028\x00",
)
# The parts of a tokenizer.json that h5store does itself.
BARE_IDS_ONLY = {"truncation": None, "padding": None, "post_processor": None}


class NamedTokenizer:
    """The tokenizer that a user names for files that hold none. It is pickled as its name."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike):
            raise UsageError(f"tokenizer is a model's name or a folder, not {name!r:.60}.")
        self.name = os.fspath(name)
        merges = "" if self.loaded is None else rules_as_json(self.loaded)[1]
        self.info = tokenizer_info(self.loaded, self.name, merges)

    def __getstate__(self) -> dict[str, object]:
        return {"name": self.name, "info": self.info}

    @cached_property
    def loaded(self) -> Any:
        return load(self.name, trust_remote_code=False)

    def decode(self, ids: Sequence[int]) -> str:
        listed = [int(token) for token in ids]
        return decode_bytes(listed) if self.loaded is None else str(self.loaded.decode(listed))


def saved_files(loaded: Any, chat_template: str | dict[str, str] | None) -> dict[str, bytes]:
    """Return the tokenizer's files by their names in a store, with the template that was used."""
    if loaded is None:
        return {}
    own = loaded.chat_template
    with tempfile.TemporaryDirectory() as folder:
        try:
            loaded.chat_template = chat_template or own
            loaded.save_pretrained(folder)
        finally:
            loaded.chat_template = own
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    name = digest({name: xxh3_64_hexdigest(data) for name, data in files.items()})
    return {f"tokenizer-{name}/{inner}": data for inner, data in files.items()}


def require_tokenizer(store: Source, purpose: str) -> None:
    """Refuse a store of ids whose tokenizer is not known."""
    if store.schema.tokenizer is None and layout_of(store.schema).sequences:
        raise UsageError(
            f"{purpose} needs to know the tokenizer, and {store.path} names none. Open "
            "Megatron's files with tokenizer=, or import them with --tokenizer."
        )


def load(name: str, trust_remote_code: bool) -> Any:
    """Return transformers' tokenizer, or None for the built-in one."""
    if name == BYTES:
        return None
    path = os.path.expanduser(name)
    if os.path.isfile(os.path.join(path, NAME)):  # a store lends its tokenizer
        lender = read_manifest(Folder(path))
        saved = lender and lender.file(TOKENIZER)
        if saved:
            path = os.path.join(path, saved)

    from transformers import AutoTokenizer

    advice = "Give a model's name on the Hugging Face Hub, a folder with a tokenizer, or 'bytes'."
    try:
        loaded = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
    except Exception as error:  # the hub, the network and each converter raise their own kinds
        reason = first_line(error)
        if "trust_remote_code" in str(error):
            advice = "If you trust its code, pass --trust-remote-code."
        raise UsageError(f"Cannot load the tokenizer {name!r}: {reason}. {advice}") from None
    if len(loaded) <= len(loaded.added_tokens_decoder) + 1:
        raise UsageError(f"The tokenizer {name!r} has no vocabulary. {advice}")
    return loaded


def tokenizer_info(
    loaded: Any, name: str, merges: str, vocabulary: dict[str, int] | None = None
) -> TokenizerInfo:
    """Describe what `load` returned. `merges` is the hash from `rules_as_json`."""
    if loaded is None:
        return TokenizerInfo(
            name=BYTES,
            fingerprint=BYTES,
            vocab_size=BYTES_EOS + 1,
            pad_id=BYTES_EOS,
            eos_id=BYTES_EOS,
            special_ids=(BYTES_EOS,),
        )
    vocabulary = vocabulary or loaded.get_vocab()  # which takes a while
    vocabulary_hash = xxh3_64_hexdigest(orjson.dumps(vocabulary, None, orjson.OPT_SORT_KEYS))
    pad_ids = loaded.pad_token_id, loaded.eos_token_id, 0
    return TokenizerInfo(
        name=name,
        fingerprint=digest(vocabulary_hash, merges, probe_ids(loaded)),
        vocab_size=max(len(loaded), max(vocabulary.values()) + 1),
        pad_id=next(token for token in pad_ids if token is not None),
        eos_id=loaded.eos_token_id,
        mask_id=getattr(loaded, "mask_token_id", None),
        special_ids=tuple(sorted(set(special_tokens(loaded, vocabulary).values()))),
    )


def special_tokens(loaded: Any, vocabulary: dict[str, int]) -> dict[str, int]:
    """Return the id of each special token, by its text."""
    named = {text: vocabulary[text] for text in loaded.all_special_tokens if text in vocabulary}
    added = loaded.added_tokens_decoder.items()
    return named | {token.content: number for number, token in added if token.special}


def probe_ids(loaded: Any) -> tuple[int, ...]:
    return tuple(token for text in PROBE for token in bare_ids(loaded, text))


def bare_ids(loaded: Any, text: str, role: str = "text") -> list[int]:
    return list(loaded(**{role: text}, add_special_tokens=False, verbose=False)["input_ids"])


def rules_as_json(loaded: Any) -> tuple[str, str]:
    """Return the rules as JSON if `tokenizers` gives the same ids by them, and the merges' hash."""
    backend = getattr(loaded, "backend_tokenizer", None)
    if backend is None:
        return "", ""
    for text in PROBE:
        wanted = bare_ids(loaded, text)  # this also resets the backend's truncation and padding
        by_backend = backend.encode(text, add_special_tokens=False).ids
        if not by_backend == wanted == bare_ids(loaded, text, "text_target"):
            return "", ""
    if getattr(loaded, "split_special_tokens", False):
        return "", ""
    try:
        rules = orjson.loads(backend.to_str())
    except Exception:  # parts that are written in Python cannot be saved
        return "", ""
    rules |= BARE_IDS_ONLY
    merges = xxh3_64_hexdigest(orjson.dumps(rules["model"].get("merges")))
    return orjson.dumps(rules).decode(), merges


class Codec(NamedTuple):
    encode: Callable[[list[str]], list[list[int]]]  # with no special tokens around them
    decode: Callable[[list[int]], str]


def codec(store: Source) -> Codec:
    """Return what turns texts into ids and back, by the tokenizer that is saved in a store."""
    files = {name.partition("/")[2]: data for name, data in store.tokenizer_files().items()}
    if not files:
        if store.schema.tokenizer and store.schema.tokenizer.name == BYTES:
            return Codec(lambda texts: [list(text.encode()) for text in texts], decode_bytes)
        raise UsageError(f"{store.path} holds no tokenizer, so its ids cannot be decoded.")
    try:
        return _codec_of(store, files)
    except Exception as error:  # neither library has a class of its own for this
        raise StoreError(f"Cannot load the tokenizer of {store.path}: {error}.") from error


def _codec_of(store: Source, files: dict[str, bytes]) -> Codec:
    if "tokenizer.json" in files:
        from tokenizers import Tokenizer

        fast = Tokenizer.from_buffer(files["tokenizer.json"])
        fast.no_truncation()
        fast.no_padding()
        return Codec(  # one at a time, since the library's threads do not survive a fork
            lambda texts: [fast.encode(text, add_special_tokens=False).ids for text in texts],
            lambda ids: str(fast.decode(ids, skip_special_tokens=False)),
        )

    from transformers import AutoTokenizer

    with unpacked(store) as copy:
        slow = AutoTokenizer.from_pretrained(copy, trust_remote_code=False)
    return Codec(
        lambda texts: [bare_ids(slow, t) for t in texts], lambda ids: str(slow.decode(ids))
    )


@contextlib.contextmanager
def unpacked(store: Source) -> Iterator[str]:
    """Yield a temporary folder with the files of a store's tokenizer, if it has any."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in store.tokenizer_files().items():
            path = Path(folder, name.partition("/")[2])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        config = Path(folder, "tokenizer_config.json")
        if config.exists():  # transformers 4 would read a vocabulary from any path that it names
            settings = json.loads(config.read_bytes())
            kept = {name: value for name, value in settings.items() if not name.endswith("_file")}
            config.write_text(json.dumps(kept))
        yield folder


def decode_bytes(ids: Sequence[int]) -> str:
    data = b"".join(bytes([i]) if i < BYTES_EOS else BYTES_EOS_TEXT.encode() for i in ids)
    return data.decode(errors="replace")
