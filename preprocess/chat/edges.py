"""The template's own text that opens and closes a reply."""

import re
from collections.abc import Callable
from itertools import takewhile

from h5store.errors import RecordError
from h5store.preprocess.chat.dialect import CALLER, REPLY, RESULT, THINKER, USER, Dialect
from h5store.preprocess.chat.extras import NO_EXTRAS

ADVICE = "Pass --assistant-header and --end-of-turn to name them, or another --chat-template"

_TWO_ROUNDS = [USER, REPLY, USER | {"content": "zqagain"}, REPLY | {"content": "zqlast"}]
_MOST_GAPS, _LONGEST_GAP = 4096, 1000  # that are remembered


class Edges:
    """Finds a reply's start and end in the gaps between markers, where no turn's text is.

    Probes show which tokens to look for. Where a reply starts is told by the record's own prompt.
    """

    def __init__(
        self, dialect: Dialect, control_tokens: list[str], header: str | None, end: str | None
    ) -> None:
        two_rounds = dialect.probe(_TWO_ROUNDS)
        if not all(turn["content"] in two_rounds for turn in _TWO_ROUNDS):
            dialect.render(*dialect.spelling.write(_TWO_ROUNDS, NO_EXTRAS))  # may say why
            raise RecordError("it does not print every turn")
        with_call = dialect.probe([USER, CALLER, RESULT, REPLY])
        asked = dialect.probe([USER], add_generation_prompt=True)
        printed = two_rounds + with_call + asked
        self._controls = {token for token in control_tokens if token.strip() and token in printed}
        longest = sorted(self._controls, key=len, reverse=True)
        self._unit = re.compile("|".join([*map(re.escape, longest), r"<[^<>\s]+>|\w+|."]), re.S)
        self._starts: dict[tuple[str, int, str], int] = {}

        self._header_was_given = bool(header)
        self.header, self._opener = (header, "") if header else self._probe_header(dialect, asked)
        if not self.header or self.header not in _gap(two_rounds, "zquser"):
            raise RecordError(f"found no assistant header in {_gap(two_rounds, 'zquser')!r}")

        middle, final = _gap(two_rounds, "zqreply"), _gap(two_rounds, "zqlast")
        self.ends = [end] if end else self._probe_ends(two_rounds, middle, final)
        # Some templates end a turn only when the next one starts. GLM's end is that one's header.
        self.last_end = end or ("" if self.ends else self._through_next_token(middle, final))
        self.ends_by_header = not self.ends
        self.ends = self.ends or self._tokens(self.last_end)
        if not any(one in middle + final for one in self.ends):
            raise RecordError(f"found no end-of-turn token in {middle!r} and {final!r}")

        middle, final = _gap(with_call, "zqvalue"), _gap(dialect.probe([USER, CALLER]), "zqvalue")
        self.last_call_end = self._through_next_token(middle, final) if self.ends_by_header else ""
        self._call_ends = self._tokens(self.last_call_end)
        if not self._call_ends and not any(one in middle for one in self.ends):
            self._call_ends = self._tokens(self._common(middle, final))[-1:]

    def start(self, gap: str, low: int, after: str, prompt: Callable[[], str]) -> int:
        """Return where a reply starts in gap[low:], which follows a turn of the role `after`.

        `prompt` gives the same gap as it is when the model is asked for this reply.
        """
        key = after, low, gap
        start = self._starts.get(key)
        if start is None:
            start = self._start(gap, low, after, prompt())
            if len(self._starts) < _MOST_GAPS and len(gap) < _LONGEST_GAP:
                self._starts[key] = start
        return start

    def _start(self, gap: str, low: int, after: str, prompt: str) -> int:
        headers = [match.end() for match in re.finditer(re.escape(self.header), gap)]
        # The prompt's last header is the reply's. Documents or tools may have brought others.
        headers = headers[max(0, min(prompt.count(self.header), len(headers)) - 1) :]
        start = next((at for at in headers if at > low), None)
        if start is None:  # some templates go on with no header, as after a tool's result
            is_prompted = after == "user" and prompt and gap.startswith(prompt.rstrip())
            if after not in ("tool", "assistant") and not is_prompted:
                raise _uncertain(f"the header {self.header!r} is not before a reply")
            return max(low, len(self._common(prompt, gap)))
        # What the prompt adds to the header, such as <think>, is no target either.
        opener = prompt.rpartition(self.header)[2] if self.header in prompt else self._opener
        for supplied in () if self._header_was_given else (opener, opener.rstrip()):
            if gap.startswith(supplied, start):
                return start + len(supplied)
        return start

    def end(self, text: str, low: int, high: int, last: bool) -> int | None:
        """Return where the first, or the `last`, end of turn in text[low:high] stops."""
        find = text.rfind if last else text.find
        for ends in (self.ends, self._call_ends):
            places = [(at, at + len(end)) for end in ends if (at := find(end, low, high)) >= 0]
            if places:
                return max(places)[1] if last else min(places)[1]
        return None

    def missing_end(self, has_text: bool) -> RecordError:
        if not has_text:
            cause = "the chat template does not end a reply that has no text"
            return RecordError(f"{cause}. Remove it, or pass --chat-template", "no certain mask")
        return _uncertain(f"the end of turn {self.ends[0]!r} is not after a reply")

    def _probe_header(self, dialect: Dialect, asked: str) -> tuple[str, str]:
        """Return what the generation prompt shares with every kind of reply, and the rest of it."""
        two_rounds = dialect.probe(_TWO_ROUNDS)
        prompt, no_prompt = _gap(asked, "zquser"), _gap(dialect.probe([USER]), "zquser")
        gaps = [_gap(two_rounds, "zquser"), _gap(two_rounds, "zqagain")]
        if prompt == no_prompt and gaps[0].strip() != no_prompt.strip():
            prompt = self._common(prompt, *gaps) if len(no_prompt) > len(gaps[0]) else gaps[0]
        others = [_gap(dialect.probe([USER, turn]), "zquser") for turn in (THINKER, CALLER)]
        shared = self._common(prompt, *gaps, *filter(None, others)).partition("<think>")[0]
        added = shared[len(self._common(shared, no_prompt)) :]
        differs = not gaps[0].startswith(prompt.rstrip()) and gaps[0][len(shared) :].strip()
        if prompt != no_prompt and not added.strip() and differs:
            raise RecordError(f"its generation prompt {prompt!r} does not match {gaps[0]!r}")
        return (added if added.strip() else shared).lstrip(), prompt[len(shared) :]

    def _probe_ends(self, two_rounds: str, middle: str, final: str) -> list[str]:
        """Return what follows a reply wherever it stands; or a token in the middle and one last."""
        closing = self._common(middle, final)
        appended = self._unit.findall(final[len(closing) :].strip())
        if appended and appended[0] in _gap(two_rounds, "zquser") and self._tokens(closing):
            # The template always appends a reply's header, which may open as any turn does.
            opening = takewhile(self._is_control_or_space, self._unit.findall(two_rounds))
            *earlier, token = self._tokens(closing)
            if earlier and token in opening:
                closing, token = closing.rpartition(token)[0], earlier[-1]
            return [closing[: closing.rindex(token) + len(token)].strip()]
        if closing.strip() and self.header not in final:
            return [closing.strip()]
        if not self._tokens(final):
            return []
        return list(dict.fromkeys(self._tokens(middle)[:1] + self._tokens(final)[:1]))

    def _through_next_token(self, middle: str, final: str) -> str:
        """Return the token that follows a reply unless it is the last, with the space before it."""
        rest = middle[len(final) :] if middle.startswith(final) else ""
        tokens = self._tokens(rest)
        if not tokens or not rest.lstrip().startswith(tokens[0]) or tokens[0] in self.header:
            return ""
        return rest[: rest.index(tokens[0]) + len(tokens[0])]

    def _is_control_or_space(self, unit: str) -> bool:
        return unit in self._controls or unit.isspace()

    def _tokens(self, text: str) -> list[str]:
        return [unit for unit in self._unit.findall(text) if unit in self._controls]

    def _common(self, *texts: str) -> str:
        """Return the texts' common start, never cut inside a token, tag or word."""
        columns = zip(*map(self._unit.findall, texts), strict=False)
        return "".join(units[0] for units in takewhile(lambda c: len(set(c)) == 1, columns))


def _gap(text: str, word: str) -> str:
    """Return what a probe shows between `word` and the next probe word."""
    return re.split("zq(?!name)" if word == "zqvalue" else "zq", text.partition(word)[2])[0]


def _uncertain(cause: str) -> RecordError:
    return RecordError(f"cannot work out the mask: {cause}. {ADVICE}", "no certain mask")
