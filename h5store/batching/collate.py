"""From samples that the user's code has seen, as dicts, to the batch that the `Batcher` makes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from h5store.batching.backend import Backend, Batch, Item, Tensor
from h5store.batching.request import Padding
from h5store.batching.styles import Style
from h5store.core.schema import IGNORE, Layout
from h5store.errors import UsageError
from h5store.kernel.arguments import Rows

# "token" is padded with 0 like its sequence, and "ragged" to its own longest. "listed" is a list.
KeyKind = Literal["token", "stacked", "ragged", "listed"]

_SEQUENCES = ("input_ids", "position_ids", "labels")


@dataclass(frozen=True)
class Collator:
    style: Style
    layout: Layout
    pad_id: int | None
    of_documents: bool  # each sample has its own length
    kinds: Mapping[str, KeyKind]  # of the keys for which it is known
    counts_positions: bool  # padding on the left comes with `position_ids`

    def __call__(self, samples: list[Item], padding: Padding, backend: Backend) -> Item:
        """Stack rows, pad documents to one width, or under `varlen` join them into one row."""
        keys = [set(sample) for sample in samples if isinstance(sample, Mapping)]
        if any(one != keys[0] for one in keys):
            odd = sorted(map(str, set.union(*keys) - set.intersection(*keys)))
            raise UsageError(f"Only some samples of a batch have {odd}. Give all the same keys.")
        as_they_are = not (
            self.style.varlen or self.of_documents or "listed" in self.kinds.values()
        )
        if as_they_are or not isinstance(samples[0], Mapping):
            return backend.collate(samples)
        by_key = {name: [sample[name] for sample in samples] for name in samples[0]}
        left = self.of_documents and self.pads_left(padding)
        if left and self.counts_positions and not self.style.isolated:
            by_key = self._with_positions(by_key, backend)
        per_token = self.token_keys(by_key, backend)
        widths = self._widths(by_key, per_token, padding.multiple if self.of_documents else 1)
        batch: Batch = {}
        for name, values in by_key.items():
            kind = self.kinds.get(name)
            if name in per_token and self.style.varlen:
                batch[name] = backend.concatenate(values)[None]
            elif name in per_token:
                on_left = left and not self._is_target(name)
                batch[name] = self._padded(name, values, widths[name], on_left, backend)
            elif kind == "ragged":
                batch |= self.ragged(name, values, padding, backend)
            else:
                batch[name] = values if kind == "listed" else backend.collate(values)
        if self.style.varlen and set(_SEQUENCES) <= set(per_token):
            # A transform's labels may be all the ids, and no document follows from the one before.
            ids, positions, labels = (batch[name] for name in _SEQUENCES)
            if ids.shape == positions.shape == labels.shape:
                labels[(positions == 0) & (labels == ids)] = IGNORE
        return batch

    def pads_left(self, padding: Padding) -> bool:
        """A model goes on from a prompt's last column, so prompts are padded on the left."""
        return self.layout.open_ended if padding.side is None else padding.side == "left"

    def ragged(
        self, name: str, runs: Sequence[Tensor], padding: Padding, backend: Backend
    ) -> Batch:
        lengths = np.array([len(run) for run in runs])
        width = round_up(int(lengths.max()), padding.multiple)
        padded = self._padded(name, runs, width, padding.side == "left", backend)
        return {name: padded, f"{name}_length": backend.array(lengths)}

    def token_keys(self, by_key: Batch, backend: Backend) -> list[str]:
        """Return the keys that hold one value for each token of a sequence."""
        key_lengths = {
            name: [len(value) for value in values]
            for name, values in by_key.items()
            if self.kinds.get(name, "token") == "token" and _has_axis(values, backend)
        }
        sequences = [lengths for name, lengths in key_lengths.items() if name.endswith(_SEQUENCES)]
        return [name for name, lengths in key_lengths.items() if lengths in sequences]

    def filling(self, name: str) -> int:
        """Return what stands in a key's padding."""
        kind = self.kinds.get(name)
        if name.endswith("labels") and kind != "token":
            return IGNORE
        if kind or not name.endswith("input_ids"):
            return 0
        if self.pad_id is None:
            raise UsageError("These documents have no known pad token. Open them with tokenizer=.")
        return self.pad_id

    def _is_target(self, name: str) -> bool:
        """Say whether a key follows a decoder's sequence, which has a length of its own."""
        return self.layout.has_target_sequence and (name == "labels" or name.startswith("target_"))

    def _with_positions(self, by_key: Batch, backend: Backend) -> Batch:
        positions = {
            f"{prefix}position_ids": [backend.array(np.arange(len(mask))) for mask in masks]
            for prefix in self.layout.prefixes
            if (masks := by_key.get(f"{prefix}attention_mask"))
        }
        return by_key | {name: values for name, values in positions.items() if name not in by_key}

    def _widths(self, by_key: Batch, names: list[str], multiple: int) -> dict[str, int]:
        """The two sides of a pair get one width, so that they can be stacked."""
        longest = {False: 1, True: 1}
        for name in names:
            target = self._is_target(name)
            longest[target] = max(longest[target], *map(len, by_key[name]))
        return {name: round_up(longest[self._is_target(name)], multiple) for name in names}

    def _padded(
        self, name: str, rows: Sequence[Tensor], width: int, left: bool, backend: Backend
    ) -> Any:
        if all(len(row) == width for row in rows):
            return backend.collate(list(rows))
        batch = backend.full(rows[0], (len(rows), width, *rows[0].shape[1:]), self.filling(name))
        for slot, row in enumerate(rows):
            start = width - len(row) if left else 0
            batch[slot, start : start + len(row)] = row
            if name in self.kinds:
                continue
            if name.endswith("position_ids") and (self.style.isolated or not left):
                first = 0 if self.style.isolated else len(row)  # isolated padding is a document
                gap = slice(0, start) if left else slice(len(row), width)
                batch[slot, gap] = backend.array(first + np.arange(width - len(row)))
            elif 0 < start < width and self.style.name == "hf" and self.filling(name) == IGNORE:
                batch[slot, start] = IGNORE  # else the model would predict it from the padding
        return batch


def _has_axis(values: Any, backend: Backend) -> bool:
    if backend.is_array(values):
        return bool(values.ndim > 1)
    return isinstance(values, list) and backend.is_array(values[0]) and values[0].ndim > 0


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def finish(batch: Item, style: Style, backend: Backend) -> Item:
    """Add what keeps documents apart inside a model, beside a batch's `position_ids`."""
    if not style.isolated or style.name == "llava" or not isinstance(batch, dict):
        return batch
    if "input_ids" in batch and not has_own_mask(batch):
        refuse_joined_documents([], batch)
    if "position_ids" not in batch:
        return batch | isolation_keys(None, style, backend)
    positions = backend.numpy(batch["position_ids"])
    if positions.ndim == 3:  # M-RoPE's, whose first axis is that of the text
        positions = positions[0]
    edges = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
    sizes, documents = np.diff(edges), None
    if style.varlen and len(positions) == 1:
        documents = np.arange(len(sizes), dtype=np.int32).repeat(sizes)[None]
    rows = Rows(positions, positions, None, None, edges, int(sizes.max(initial=0)), documents)
    return batch | isolation_keys(rows, style, backend)


def has_own_mask(batch: Mapping[str, Any]) -> bool:
    """Say whether the user's code has said for each pair of tokens which attends to which."""
    return bool(getattr(batch.get("attention_mask"), "ndim", 0) > 2)


def refuse_joined_documents(given: list[Tensor], made: Mapping[str, Any]) -> None:
    """Hold a batch of isolated rows against the positions that the user's code was given.

    With an attention mask, a transformers model ignores where documents start.
    """
    positions = made.get("position_ids")
    if positions is not None and "attention_mask" not in made:
        is_cut = math.prod(positions.shape) < sum(map(len, given))
        if is_cut or int((positions == 0).sum()) >= sum(int((row == 0).sum()) for row in given):
            return
    raise UsageError(
        "These rows are packed, and after a transform or collate function their documents would "
        "attend to each other: it changes or drops position_ids, or adds an attention_mask. Leave "
        "those keys as they are. In place of a library's collator, pass dataset.collate as "
        "collate_fn or data_collator. To let documents see each other, pass "
        "isolate_documents=False."
    )


def isolation_keys(rows: Rows | None, style: Style, backend: Backend) -> Batch:
    """Return where documents start, as flash attention and linear attention take it."""
    keys: Batch = {}
    if rows and rows.edges is not None:
        if not rows.ids.size:
            raise UsageError(
                "This batch has no tokens, since all its documents are empty. Leave those out "
                "with where('tokens > 0')."
            )
        keys["cu_seq_lens_q"] = keys["cu_seq_lens_k"] = backend.array(rows.edges)
        keys["max_length_q"] = keys["max_length_k"] = rows.longest
        if rows.documents is not None:
            keys["seq_idx"] = backend.array(rows.documents)
    if style.name == "hf":  # with its cache on, a transformers model ignores document starts
        keys["use_cache"] = backend.array(np.array(False))
    return keys
