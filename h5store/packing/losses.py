"""Account for every document and token, in `prepare` and in `pack` alike."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from h5store.core.schema import LAYOUTS
from h5store.hashing import Indices
from h5store.packing.fit import Fit, spelled
from h5store.packing.truncation import IMAGE_CUT, OVERLONG, TRUNCATED, Fitted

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

    def count_cuts(self, fit: Fit, lengths: Indices, fitted: Fitted) -> None:
        """Count what documents of these `lengths`, as [documents, sequences], lost or had split."""
        for reason, dropped in fitted.dropped:
            self.tokens_dropped[reason] += int(lengths[dropped].sum())
        self.tokens_dropped[TRUNCATED] += int(lengths[fitted.kept].sum() - fitted.lengths.sum())
        fate = "documents_split" if fit.overlong == "split" else "documents_truncated"
        self.counts[fate] += int(fitted.long[fitted.kept].sum())

    def summary(self) -> dict[str, object]:
        summary: dict[str, object] = {name: int(self.counts[name]) for name in _COUNTS}
        for name in ("dropped", "tokens_dropped", "notes"):
            counts = sorted(getattr(self, name).items())
            summary[name] = {reason: int(count) for reason, count in counts if count}
        if self.lengths:
            summary["lengths"] = dict(sorted(self.lengths.items(), key=lambda item: int(item[0])))
        return summary

    def warnings(self, fit: Fit, flags: bool) -> dict[str, str]:
        """Return the warnings by their codes. `flags` words them for `prepare`, not for `pack`."""
        counts, option, warnings = self.counts, partial(spelled, flags=flags), {}
        seq_len = "--seq-len" if flags else "seq_len"
        loss = self._large_loss(fit) if flags else self._any_loss()
        if loss:
            advice = f"Raise {seq_len}"
            if fit.rules.splittable:
                advice = f"{option('overlong', 'split')} keeps them all"
            elif fit.overlong == "drop":
                advice += f", or keep their starts with {option('overlong', 'truncate')}"
            warnings["dropped"] = f"{loss}. {advice}."
        if fit.rules.supervised and counts["documents_truncated"]:
            warnings["cut_answers"] = (
                f"{counts['documents_truncated']:,} answers were cut short and lost their last "
                f"token, so they do not teach when to stop. Raise {seq_len} or pass "
                f"{option('overlong', 'drop')}."
            )
        padding = counts["padding_tokens"] / max(1, counts["padding_tokens"] + counts["tokens"])
        if padding > _PADDING_LIMIT and counts["rows"] > 1:
            packable = LAYOUTS[fit.layout].packable and fit.packing == "none"
            advice = f"Pass {option('packing', 'best-fit')}" if packable else f"Lower {seq_len}"
            warnings["padding"] = (
                f"{padding:.0%} of the rows is padding. {advice}, or load with trim_padding=True."
            )
        if counts["bad_records"]:
            warnings["bad_records"] = f"{counts['bad_records']:,} bad records were skipped."
        return warnings

    def _large_loss(self, fit: Fit) -> str:
        """A store's summary lists every loss, so only a large one needs a warning."""
        share = self.tokens_dropped.total() / max(1, self.counts["tokens_in"])
        too_long = sum(self.tokens_dropped[why] for why in (OVERLONG, TRUNCATED, IMAGE_CUT))
        is_large = share > _DROPPED_LIMIT and (too_long or fit.overlong == "truncate")
        return f"{share:.0%} of the tokens were dropped" if is_large else ""

    def _any_loss(self) -> str:
        counts, lost = self.counts, self.tokens_dropped.total()
        if not lost:
            return ""
        fates = [f"{count:,} dropped ({reason})" for reason, count in (+self.dropped).items()]
        if counts["documents_truncated"]:
            fates.append(f"{counts['documents_truncated']:,} cut short")
        return (
            f"Of {counts['documents'] + self.dropped.total():,} documents, {' and '.join(fates)}, "
            f"which loses {lost:,} tokens ({lost / counts['tokens_in']:.1%})"
        )
