"""Which settings name a job, and how two jobs differ.

A job's identity names its receipts and `text_loader`'s caches, and finished stores are compared
by it. So a new setting must change nothing for those who do not use it.
"""

from collections.abc import Mapping
from typing import Any

from h5store.preprocess.settings import Settings

# These decide how the work is done, and change no shard.
_HOW_NOT_WHAT = {"workers", "on_error", "fast_tokenizer", "streaming"}
# A job is named by the columns that were found, whether or not a flag pointed to them.
_COLUMN_FLAGS = {
    *("text_column", "pair_column", "label_column", "ids_column", "prompt_column"),
    *("completion_column", "messages_column", "chosen_column", "rejected_column", "image_column"),
}
# The first release wrote these down even at their defaults. Never add to them.
_ALWAYS_RECORDED = {
    *_HOW_NOT_WHAT,
    *_COLUMN_FLAGS,
    *("format", "encoding", "delimiter", "text_unit", "dataset_config", "split", "limit"),
    *("tokenizer", "seq_len", "packing", "overlong", "compact", "splits", "special_as_text"),
    *("task", "class_names", "target_seq_len"),
    *("chat_template", "template_variables", "assistant_header", "end_of_turn", "per_turn"),
    *("image_dir", "image_mode", "processor", "image_tokens", "image_token"),
}
_HASHED = {"tokenizer", "chat_template", "record_fn", "processor", "input_store"}


def recorded_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings as a manifest lists them."""
    changed = settings.model_dump(mode="json", exclude_defaults=True)
    recorded = {
        name: value
        for name, value in settings.model_dump(mode="json", exclude={"workers"}).items()
        if name in _ALWAYS_RECORDED or name in changed
    }
    if settings.special_as_text is False:  # manifests have False for the default too
        recorded["special_as_tokens"] = True
    return recorded | {"special_as_text": bool(settings.special_as_text)}


def deciding_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that are part of a job's identity."""
    left_out = _HOW_NOT_WHAT | _COLUMN_FLAGS
    recorded = recorded_settings(settings)
    return {name: value for name, value in recorded.items() if name not in left_out}


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Say how two identities differ."""
    differences = []
    for name in dict.fromkeys([*new, *old]):
        was, now = old.get(name), new.get(name)
        if was == now or (name in _ALWAYS_RECORDED and not was and not now):
            continue
        if name in _HASHED:
            differences.append(f"{name} has changed")
        else:
            differences.append(f"{name} was {was!r:.80}, and is now {now!r:.80}")
    return differences
