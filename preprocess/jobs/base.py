"""What every job has, whether it tokenizes records or reads other stores, and what names it.

A job's identity names its receipts and `text_loader`'s caches, and finished stores are compared
by it. So a new setting must change nothing for those who do not use it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from h5store.errors import UsageError
from h5store.format.layouts import LAYOUTS
from h5store.format.schema import Schema
from h5store.packing.fit import Fit, choose_fit
from h5store.packing.rules import DETAIL, Rules
from h5store.preprocess.settings import Settings

# These decide how the work is done, and change no shard.
_HOW_NOT_WHAT = {"workers", "on_error", "fast_tokenizer", "streaming"}
_HASHED = {"tokenizer", "chat_template", "record_fn", "processor", "input_store"}


@dataclass(frozen=True)
class BaseJob(ABC):
    """What to make of the inputs. It travels to every task, and knows no output folder."""

    settings: Settings
    schema: Schema
    fit: Fit
    identity: dict[str, Any]  # all that decides the shards, beside the content of input files

    @property
    @abstractmethod
    def recognised(self) -> str:
        """What the inputs are taken to be, in a few words."""

    @property
    def splits(self) -> list[str]:
        """The names of the stores in the folder. The folder itself has the empty name."""
        return list(self.settings.splits or [""])


def fit_of(settings: Settings, layout: str, rules: Rules, title: str | None = None) -> Fit:
    if settings.seq_len is None:
        return Fit.unlimited(layout, rules)
    return choose_fit(
        layout,
        rules,
        settings.seq_len,
        settings.packing,
        settings.overlong,
        settings.target_seq_len,
        title=title,
        flags=True,
    )


def with_fit(settings: Settings, fit: Fit) -> Settings:
    """Return the settings with the defaults for these documents filled in."""
    if settings.seq_len is None:
        return settings.model_copy(update={"compact": False})  # it changes nothing for documents
    return settings.model_copy(update={"packing": fit.packing, "overlong": fit.overlong})


def fitted_schema(settings: Settings, documents: Schema, fit: Fit) -> Schema:
    """Return the schema of the store that is written, from that of its whole documents."""
    if settings.seq_len is None:
        return documents.model_copy(update={"details": documents.details | fit.rules.details()})
    if LAYOUTS[documents.layout].documents_only:
        raise UsageError(
            f"Only a document store holds {documents.layout} records. Leave --seq-len out, and to "
            f"make rows of one length when loading, call dataset.pack({settings.seq_len})."
        )
    details = {name: value for name, value in documents.details.items() if name != DETAIL}
    rows = documents.with_widths(fit.widths)
    return rows.model_copy(update={"packing": fit.packing, "details": details})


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
