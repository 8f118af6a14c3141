"""The template's own text that opens and closes an assistant turn, learned from probes."""

import re
from itertools import takewhile

from h5store.errors import RecordError
from h5store.preprocess.chat.dialect import CALLER, REPLY, RESULT, THINKER, USER, Dialect

FLAGS = "Name the text around a reply with --assistant-header and --end-of-turn"


class Edges:
    """Finds a reply's start and end in the gaps between marks, where no message's text is."""

    def __init__(
        self, dialect: Dialect, control_tokens: list[str], header: str | None, end: str | None
    ) -> None:
        again = [USER | {"content": "zqagain"}, REPLY | {"content": "zqlast"}]
        talk = dialect.probe([USER, REPLY, *again])
        if not all(word in talk for word in ("zquser", "zqreply", "zqagain", "zqlast")):
            dialect.render(*dialect.adapt([USER, REPLY, *again], None, "", []))  # may say why
            raise RecordError("it does not print every turn")
        called = dialect.probe([USER, CALLER, RESULT, REPLY])
        asked = dialect.probe([USER], add_generation_prompt=True)
        self._controls = {t for t in control_tokens if t.strip() and t in talk + called + asked}
        longest = sorted(self._controls, key=len, reverse=True)
        self._unit = re.compile("|".join([*map(re.escape, longest), r"<[^<>\s]+>|\w+|."]), re.S)

        # The header is what the generation prompt shares with every kind of reply. The rest of
        # that prompt, such as an opening <think>, is no target either where a reply has it.
        prompt, bare = _gap(asked, "zquser"), _gap(dialect.probe([USER]), "zquser")
        gaps = [_gap(talk, "zquser"), _gap(talk, "zqagain")]
        if prompt == bare and gaps[0].strip() != bare.strip():
            prompt = self._common(prompt, *gaps) if len(bare) > len(gaps[0]) else gaps[0]
        for turn in (THINKER, CALLER):
            gaps += filter(None, [_gap(dialect.probe([USER, turn]), "zquser")])
        shared = self._common(prompt, *gaps).partition("<think>")[0]
        own = shared[len(self._common(shared, bare)) :]
        self.header = header or (own if own.strip() else shared).lstrip()
        self.opener = "" if header else prompt[len(shared) :]
        if not self.header or self.header not in gaps[0]:
            raise RecordError(f"found no assistant header in {gaps[0]!r}")
        if not header and prompt != bare and not own.strip() and gaps[0][len(shared) :].strip():
            raise RecordError(f"its generation prompt {prompt!r} does not match {gaps[0]!r}")
        # Some templates go on after a tool's result with no header.
        resumed = dialect.probe([USER, CALLER, RESULT], add_generation_prompt=True)
        self.after_tool = self._common(_gap(resumed, "zqresult"), _gap(called, "zqresult")).lstrip()

        middle, final = _gap(talk, "zqreply"), _gap(talk, "zqlast")
        self.given_end = bool(end)
        self.ends = [end] if end else self._ends(middle, final)
        if not any(found in middle + final for found in self.ends):
            raise RecordError(f"found no end-of-turn token in {middle!r} and {final!r}")
        self.call_ends = self.ends
        after_call = _gap(called, "zqvalue")
        if dialect.calls and not any(found in after_call for found in self.ends):
            closing = self._common(after_call, _gap(dialect.probe([USER, CALLER]), "zqvalue"))
            self.call_ends = self.ends + self._tokens(closing)[-1:]

    def start(self, text: str, low: int, high: int, after: str) -> int:
        """Where a reply starts in text[low:high], which follows a turn of the role `after`."""
        header = self.header
        if after == "tool" and self.after_tool and text.find(header, low, high) < 0:
            header = self.after_tool
        at = text.find(header, low, high)
        # Before the first user turn, a tool's description could hold the header's text.
        if at < 0 or (after == "system" and text.count(header, low, high) > 1):
            raise _uncertain(f"the header {header!r} is not before a reply that follows a {after}")
        at += len(header)
        for opener in (self.opener, self.opener.rstrip()):
            if text.startswith(opener, at, high):
                return at + len(opener)
        return at

    def end(self, text: str, low: int, high: int, after_text: bool) -> int:
        """Where a reply ends in text[low:high], which follows its last mark."""
        if after_text:
            found = [(at, end) for end in self.ends if (at := text.find(end, low, high)) >= 0]
        else:  # a call's arguments come first, and may hold anything
            found = [(at, end) for end in self.call_ends if (at := text.rfind(end, low, high)) >= 0]
        if not found:
            raise _uncertain(f"the end of turn {self.ends[0]!r} is not after a reply")
        at, end = min(found) if after_text else max(found)
        return at + len(end)

    def _ends(self, middle: str, final: str) -> list[str]:
        """What follows a reply wherever it stands; or one token in the middle and one at last."""
        closing = self._common(middle, final).strip()
        if closing and self.header not in final:
            return [closing]
        if not self._tokens(final):
            return []
        return list(dict.fromkeys(self._tokens(middle)[:1] + self._tokens(final)[:1]))

    def _tokens(self, text: str) -> list[str]:
        return [unit for unit in self._unit.findall(text) if unit in self._controls]

    def _common(self, *texts: str) -> str:
        """The texts' common start, never cut inside a token, tag or word."""
        columns = zip(*((m[0] for m in self._unit.finditer(t)) for t in texts), strict=False)
        return "".join(same[0] for same in takewhile(lambda c: len(set(c)) == 1, columns))


def _gap(text: str, word: str) -> str:
    """What a probe shows between `word` and the next probe word."""
    return re.split("zq(?!name)" if word == "zqvalue" else "zq", text.partition(word)[2])[0]


def _uncertain(cause: str) -> RecordError:
    return RecordError(f"cannot work out the mask: {cause}. {FLAGS}.", "no certain mask")
