"""What reading left out, collected by file for a store's summary."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

_MAX_NAMES = 10  # a folder may hold a million images


@dataclass
class Notice:
    """One statement, and the files that it is true of."""

    text: str
    advice: str
    names: list[str] = field(default_factory=list)  # the first few
    count: int = 0
    last: str = ""

    def __str__(self) -> str:
        files = ", ".join(self.names)
        if self.count > len(self.names):
            files += f" and {self.count - len(self.names):,} more"
        count = "1 file" if self.count == 1 else f"{self.count:,} files"
        return f"{self.text} ({count}): {files}. {self.advice}".strip()


class Notices:
    """Notices in the order of their first mention. Files must arrive in the order of reading."""

    def __init__(self) -> None:
        self._by_text: dict[str, Notice] = {}

    def __iter__(self) -> Iterator[Notice]:
        return iter(self._by_text.values())

    def note(self, name: str, text: str, advice: str = "") -> None:
        self.extend([Notice(text, advice, [name], 1, name)])

    def extend(self, notices: Iterable[Notice]) -> None:
        for new in notices:
            notice = self._by_text.setdefault(new.text, Notice(new.text, new.advice))
            repeated = int(new.names[0] == notice.last)  # by another piece of the same file
            notice.names = (notice.names + new.names[repeated:])[:_MAX_NAMES]
            notice.count += new.count - repeated
            notice.last = new.last
