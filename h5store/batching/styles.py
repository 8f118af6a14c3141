"""The batch styles: how tokens and their targets are handed to a model."""

from dataclasses import dataclass

import numpy as np

from h5store.batching.request import BatchRequest
from h5store.core.runs import Runs
from h5store.core.samples import TARGET, Ids, Tokens
from h5store.core.schema import TokenizerInfo
from h5store.errors import UsageError
from h5store.hashing import derive, key
from h5store.source import Source


@dataclass(frozen=True)
class Style:
    name: str
    isolated: bool
    varlen: bool = False
    mlm_probability: float = 0.15
    keep_last_target: bool = False  # read one token more, which is the target of a row's last


def can_isolate(source: Source, style: str) -> bool:
    return source.layout.packable and style != "mlm"


def choose_style(
    source: Source,
    name: str,
    isolate: bool | None,
    varlen: bool,
    mlm_probability: float,
    keep_last_target: bool,
) -> Style:
    """Check a dataset's arguments. Best-fit rows are isolated by default."""
    schema, layout = source.schema, source.layout
    if not layout.styles:
        raise UsageError(
            f"h5store cannot tell what the features {schema.details['features']} mean. Check "
            "their names. To load them as they are, give h5store.open(...) to the loader."
        )
    if name not in layout.styles:
        known = " or ".join(map(repr, layout.styles))
        raise UsageError(f"The style of a {schema.layout} store is {known}, not {name!r}.")
    if name == "mlm" and (not schema.tokenizer or schema.tokenizer.mask_id is None):
        raise UsageError("style='mlm' needs a mask token, and this store's tokenizer has none.")
    if not 0 < mlm_probability <= 1:
        raise UsageError(f"mlm_probability must lie between 0 and 1, not {mlm_probability}.")
    if (isolate or varlen) and not can_isolate(source, name):
        raise UsageError(f"{name!r} batches of a {schema.layout} store cannot isolate documents.")
    if varlen and isolate is False:
        raise UsageError("varlen=True isolates documents, so isolate_documents cannot be False.")
    if keep_last_target:
        _check_last_target(source, name)
    if isolate is None:
        isolate = varlen or (can_isolate(source, name) and schema.packing == "best-fit")
    return Style(name, bool(isolate), bool(varlen), mlm_probability, bool(keep_last_target))


def _check_last_target(source: Source, style: str) -> None:
    if style != "shifted" or source.layout.paired:
        raise UsageError("keep_last_target is for text in style='shifted'.")
    for store in source.leaves:
        if store.splits_documents and store.schema.packing != "concat":
            raise UsageError(
                f"The rows of {store.path} do not say where a split document goes on, so "
                "keep_last_target cannot find their last targets. Prepare a store without "
                "--seq-len, and pack() it."
            )


def masked(
    tokens: Tokens, tokenizer: TokenizerInfo, probability: float, request: BatchRequest
) -> tuple[Tokens, Ids]:
    """Choose targets as BERT does: mask 80% of them, replace 10% and keep 10%.

    Return the changed tokens, and their labels.
    """
    labels, flags, lengths = tokens
    keys = derive(key("mlm", request.seed), np.array(request.positions))
    noise = derive(keys.repeat(lengths), Runs(0 * lengths, lengths).numbers())
    eligible = ((flags & TARGET) != 0) & ~np.isin(labels, tokenizer.special_ids)
    chance = np.where(eligible, (noise >> 40) * 2.0**-24, 2)
    # Every sample keeps one target at least, or a batch of short ones could give a NaN loss.
    lowest = np.minimum.reduceat(np.append(chance, 2), tokens.starts)
    chosen = eligible & ((chance < probability) | (chance == lowest.repeat(lengths)))
    rest, action = np.divmod(noise[chosen] & (1 << 40) - 1, 10)
    ids, random = labels.astype(np.uint32), (rest % tokenizer.vocab_size).astype(np.uint32)
    ids[chosen] = np.where(
        action < 8, tokenizer.mask_id or 0, np.where(action == 8, random, ids[chosen])
    )
    return Tokens(ids, chosen * np.uint8(TARGET), lengths), labels
