"""Check that a store's token ids mean to a model, or to a tokenizer, what they meant to it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from h5store.core.schema import TokenizerInfo, layout_of
from h5store.errors import UsageError
from h5store.loaders.models.adapter import checked_by_user, if_checked
from h5store.loaders.models.inspection import ModelInfo
from h5store.loading.spec import sources_of
from h5store.source import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_IDS_AT_A_TIME = 1024
_PREPARE_AGAIN = "Prepare the data again with the model's tokenizer."
_ADVICE = f"{_PREPARE_AGAIN} {if_checked('vocabulary', 'the store has the right one')}"


def check_tokenizer(dataset: object, tokenizer: Any) -> None:
    """Raise if a dataset's stores were made with another vocabulary than `tokenizer` has.

    It may also be a processor. Added tokens and the choice of a pad token make no difference.
    """
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if not hasattr(tokenizer, "added_tokens_decoder") or "vocabulary" in checked_by_user(dataset):
        return  # None, or an image processor
    stores = [view.store for view in sources_of(dataset).views.values()]
    for stored, store in _by_tokenizer(stores).items():
        _compare(store, stored, tokenizer)


def check_pretrained_vocabulary(model: ModelInfo, stores: Sequence[Source]) -> None:
    """Hold the stores against the tokenizer that lies with a model, or else against its EOS."""
    name = getattr(model.config, "name_or_path", "")
    others = {
        stored: store for stored, store in _by_tokenizer(stores).items() if stored.name != name
    }
    if not name or not others:
        return  # a config that was made by hand has a default EOS, which says nothing
    tokenizer = _tokenizer_at_hand(name)
    eos = getattr(model.text_config, "eos_token_id", None)
    eos_ids = [eos] if isinstance(eos, int) else list(eos or ())
    for stored, store in others.items():
        if tokenizer is not None:
            _compare(store, stored, tokenizer)
        elif eos_ids and stored.special_ids and not set(eos_ids) & set(stored.special_ids):
            raise UsageError(
                f"{name} ends a text with the id {eos_ids[0]}, which is no special token of "
                f"{stored.name}, the tokenizer of {store.path}. They seem to have different "
                f"vocabularies. {_ADVICE}"
            )


def _by_tokenizer(stores: Sequence[Source]) -> dict[TokenizerInfo, Source]:
    parts = (part for store in stores for part in store.leaves)
    return {part.schema.tokenizer: part for part in parts if part.schema.tokenizer}


def _tokenizer_at_hand(name: str) -> "PreTrainedTokenizerBase | None":
    """Nothing is downloaded, and no code of the model's is run."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, local_files_only=True, trust_remote_code=False
        )
    except Exception:  # each converter raises its own kinds
        return None
    # Where it finds no files, transformers makes one of special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1 else None


def _compare(store: Source, stored: TokenizerInfo, tokenizer: "PreTrainedTokenizerBase") -> None:
    name = tokenizer.name_or_path or type(tokenizer).__name__
    try:
        store.decode([0])
    except UsageError:  # a foreign store, which has only the name and a few numbers
        if stored.eos_id is not None and stored.eos_id not in tokenizer.added_tokens_decoder:
            raise UsageError(
                f"{store.path} was made with {stored.name} and ends its documents with the id "
                f"{stored.eos_id}, which is no special token of {name}. {_ADVICE}"
            ) from None
        return

    def stored_text(ids: list[int]) -> str:
        return "".join(store.decode(ids).split())  # decoders differ in the spaces that they add

    def given_text(ids: list[int]) -> str:
        return "".join(str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)).split())

    added = {*tokenizer.added_tokens_decoder, *stored.special_ids}
    shared = [n for n in range(min(stored.vocab_size, len(tokenizer))) if n not in added]
    for start in range(0, len(shared), _IDS_AT_A_TIME):
        ids = shared[start : start + _IDS_AT_A_TIME]
        if stored_text(ids) == given_text(ids):
            continue
        for number in ids:
            if stored_text([number]) != given_text([number]):
                raise UsageError(
                    f"{store.path} holds the ids of {stored.name}, and the tokenizer {name} has "
                    f"another vocabulary: id {number:,} is {store.decode([number])!r} in the store "
                    f"and {tokenizer.decode([number])!r} here. {_ADVICE}"
                )


def check_embeddings(model: ModelInfo, stores: Sequence[Source]) -> int | None:
    """Raise if the model lacks embeddings that the stores need.

    Return its number of embeddings if the batches must be checked against it: some models have
    none for a special token that text never holds, and some stores name no tokenizer.
    """
    size = _vocabulary_size(model)
    if size is None:
        return None
    in_doubt = False
    for store in stores:
        stored = store.schema.tokenizer
        if stored is None:
            in_doubt |= bool(layout_of(store.schema).sequences)
            continue
        beyond = set(range(size, stored.vocab_size))
        unused = set(stored.special_ids) - {stored.eos_id, stored.pad_id}
        if beyond - unused:
            raise UsageError(
                f"The tokenizer of {store.path}, {stored.name}, has {stored.vocab_size:,} ids, and "
                f"{model.name} has {size:,} embeddings. {_PREPARE_AGAIN} If it is that one with "
                f"added tokens, call model.resize_token_embeddings({stored.vocab_size}) first."
            )
        in_doubt |= bool(beyond)
    return size if in_doubt else None


def _vocabulary_size(model: ModelInfo) -> int | None:
    if model.pretrained is not None:
        return getattr(model.embedding, "num_embeddings", None)
    # A model of the user's own does not say which table is that of the tokens.
    tables = (one for one in model.module.modules() if isinstance(one, torch.nn.Embedding))
    return max((table.num_embeddings for table in tables), default=None)
