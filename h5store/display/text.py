"""Plain text that is safe to print."""

import re
from collections.abc import Callable, Sequence

# Control characters but newline and tab, lone surrogates, and marks that reorder text
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}" if count == 1 else f"{count:,} {unit}s"


def aligned(table: Sequence[Sequence[str]], justify: Callable[[str, int], str]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(justify, row, widths)).rstrip() for row in table]


def places(origins: Sequence[tuple[str, int]]) -> list[str]:
    """Return a sample's origins as one phrase for each file."""
    by_file: dict[str, list[str]] = {}
    for file, line in origins:
        by_file.setdefault(file, []).append(str(line))
    return [
        f"{file}, {'line' if len(lines) == 1 else 'lines'} {', '.join(lines)}"
        for file, lines in by_file.items()
    ]
