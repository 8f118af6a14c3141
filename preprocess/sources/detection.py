"""Tell a file's format from its name, or else from its first bytes."""

import os
import re
from typing import BinaryIO

from h5store.errors import UsageError
from h5store.preprocess.sources.decoding import is_binary, start_of
from h5store.preprocess.sources.formats import text
from h5store.preprocess.sources.formats.registry import FORMATS, PLAIN_TEXT
from h5store.preprocess.sources.inputs import FileOptions, Input
from h5store.preprocess.sources.streams import COMPRESSED, decompressed

ARCHIVE = "archive"  # in place of a format: each file inside has its own
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tzst")
CODE_SUFFIXES = frozenset(
    """.py .pyi .pyx .c .h .cc .cpp .cxx .hpp .cu .cuh .cs .java .kt .scala .go .rs .swift .m .mm
    .js .jsx .mjs .cjs .ts .tsx .vue .rb .php .pl .pm .lua .r .hs .ml .ex .exs .erl .clj .dart .zig
    .f90 .asm .s .sql .sh .bash .zsh .ps1 .bat .lean .v .sv .sol .proto""".split()  # noqa: SIM905
)
# These are text beside source code. By themselves they more likely hold records or markup.
PROJECT_SUFFIXES = frozenset(
    """.toml .cfg .ini .conf .yaml .yml .xml .html .css .scss .in .lock .typed .cmake .mk .gradle
    .mod .sum .j2 .jinja""".split()  # noqa: SIM905
)
LEAVE_OUT = "To leave it out, name the files to read with --include, as in --include '*.jsonl'."

_BY_SUFFIX = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}


def suffix_of(name: str) -> str:
    """Return the suffix in lower case, looking past that of any compression."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSED else suffix


def has_data_suffix(name: str) -> bool:
    return suffix_of(name) in _BY_SUFFIX or suffix_of(name) in ARCHIVE_SUFFIXES


def format_by_name(name: str, options: FileOptions) -> str | None:
    suffix = suffix_of(name)
    if suffix in ARCHIVE_SUFFIXES:
        return ARCHIVE
    if options.format:
        return options.format
    return PLAIN_TEXT if suffix in CODE_SUFFIXES else _BY_SUFFIX.get(suffix)


def unknown_suffix(name: str) -> UsageError:
    return UsageError(
        f"{name}: its suffix names no known format. Pass --format (text, csv, ...) if it holds "
        f"data to train on. {LEAVE_OUT}"
    )


def format_by_content(file: Input, raw: BinaryIO) -> str:
    suffix = suffix_of(file.name)
    has_suffix = bool(suffix.strip(".0123456789"))
    stored = decompressed(file, raw).read(512)
    for name, format in FORMATS.items():
        if format.magic and re.match(format.magic, stored):
            return name
    # Spreadsheets, checkpoints and much else are zip files too, under suffixes of their own.
    if not has_suffix and (stored.startswith(b"PK\3\4") or stored[257:262] == b"ustar"):
        return ARCHIVE
    head = start_of(file, raw)
    text.refuse_stand_ins(file, head)
    if is_binary(head) or head.startswith(b"%PDF-"):
        raise UsageError(
            f"{file.name} is not JSON, CSV, text, Parquet, Arrow, zip or tar. "
            f"Export its content to one of these, or pass its --encoding. {LEAVE_OUT}"
        )
    for name, format in FORMATS.items():  # again, now past any byte-order mark or UTF-16
        if format.magic and re.match(format.magic, head):
            return name
    if has_suffix and suffix not in PROJECT_SUFFIXES:
        raise unknown_suffix(file.name)
    return PLAIN_TEXT
