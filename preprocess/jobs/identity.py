"""Which settings name a job, and how two jobs differ.

A job's identity names its receipts and `text_loader`'s caches, and finished stores are compared
by it. So a new setting must change nothing for those who do not use it.
"""

from collections.abc import Mapping

from h5store.preprocess.settings import Settings

# These decide how the work is done, and change no shard.
_HOW_NOT_WHAT = {"workers", "on_error", "fast_tokenizer", "streaming"}
_HASHED = {"tokenizer", "chat_template", "record_fn", "processor", "input_store"}


def recorded_settings(settings: Settings) -> dict[str, object]:
    """Return the settings as a manifest lists them."""
    return settings.model_dump(mode="json", exclude={"workers"})


def deciding_settings(settings: Settings) -> dict[str, object]:
    """Return the settings that are part of a job's identity."""
    given = settings.model_dump(mode="json", exclude_defaults=True, exclude=_HOW_NOT_WHAT)
    if settings.special_as_text is False:  # older identities have False for the default too
        given["special_as_tokens"] = True
    # A job is named by the columns that were found, whether or not a flag pointed to them.
    return {name: value for name, value in given.items() if not name.endswith("_column")}


def changes(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """Say how two identities differ. A setting that one lacks is at its default."""
    defaults = recorded_settings(Settings()) | {"special_as_text": False}
    differences = []
    for name in dict.fromkeys([*new, *old]):
        was, now = old.get(name, defaults.get(name)), new.get(name, defaults.get(name))
        if was == now:
            continue
        if name in _HASHED:
            differences.append(f"{name} has changed")
        else:
            differences.append(f"{name} was {was!r:.80}, and is now {now!r:.80}")
    return differences
