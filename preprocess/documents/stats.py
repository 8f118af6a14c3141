"""Account for every record and token of a run."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from h5store.format.layouts import LAYOUTS
from h5store.packing.fit import Fit
from h5store.packing.truncation import IMAGE_CUT, OVERLONG, TRUNCATED
from h5store.preprocess.settings import Settings

FILTERED = "left out by the record function"

_COUNTS = ["records", "bad_records", "documents", "documents_split", "documents_truncated"]
_COUNTS += ["rows", "tokens_in", "tokens", "target_tokens", "padding_tokens"]
_DROPPED_LIMIT, _PADDING_LIMIT = 0.05, 0.3


@dataclass
class Stats:
    """tokens_in = tokens + all of tokens_dropped."""

    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)  # records or samples, by reason
    tokens_dropped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)  # how many records each is true of
    lengths: Counter[str] = field(default_factory=Counter)  # a histogram, for a document store

    def add(self, other: "Stats") -> None:
        for name, counter in vars(other).items():
            if counter:
                getattr(self, name).update(counter)

    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {name: int(self.counts[name]) for name in _COUNTS}
        for name in ("dropped", "tokens_dropped", "notes"):
            counts = sorted(getattr(self, name).items())
            summary[name] = {reason: int(count) for reason, count in counts if count}
        if self.lengths:
            summary["lengths"] = dict(sorted(self.lengths.items(), key=lambda item: int(item[0])))
        return summary

    def warnings(self, settings: Settings, fit: Fit) -> dict[str, str]:
        """Return the warnings by their codes."""
        warnings = self._row_warnings(fit) if settings.seq_len else {}
        if self.counts["bad_records"]:
            warnings["bad_records"] = f"{self.counts['bad_records']:,} bad records were skipped."
        return warnings

    def _row_warnings(self, fit: Fit) -> dict[str, str]:
        warnings, counts = {}, self.counts
        share = sum(self.tokens_dropped.values()) / max(1, counts["tokens_in"])
        too_long = sum(self.tokens_dropped[why] for why in (OVERLONG, TRUNCATED, IMAGE_CUT))
        if share > _DROPPED_LIMIT and (too_long or fit.overlong == "truncate"):
            if fit.rules.splittable:
                advice = "--overlong split keeps them all"
            elif fit.overlong == "drop":
                advice = "Raise --seq-len, or keep their starts with --overlong truncate"
            else:
                advice = "Raise --seq-len"
            warnings["dropped"] = f"{share:.0%} of the tokens were dropped. {advice}."
        if fit.rules.supervised and counts["documents_truncated"]:
            warnings["cut_answers"] = (
                f"{counts['documents_truncated']:,} answers were cut short and lost their last "
                "token, so they do not teach when to stop. Raise --seq-len or pass --overlong drop."
            )
        padding = counts["padding_tokens"] / max(1, counts["padding_tokens"] + counts["tokens"])
        if padding > _PADDING_LIMIT and counts["rows"] > 1:
            packable = LAYOUTS[fit.layout].packable and fit.packing == "none"
            advice = "Pass --packing best-fit" if packable else "Lower --seq-len"
            warnings["padding"] = (
                f"{padding:.0%} of the rows is padding. {advice}, or load with trim_padding=True."
            )
        return warnings
