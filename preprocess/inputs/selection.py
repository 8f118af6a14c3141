"""Choose the data among the files of a folder, glob or archive, and tell each file's format."""

import os
import re
from bisect import bisect
from collections import defaultdict
from fnmatch import fnmatchcase
from typing import BinaryIO

from h5store.errors import UsageError
from h5store.file_names import HELD_OUT, TRAINING, words_of
from h5store.preprocess.inputs.formats import text
from h5store.preprocess.inputs.formats.registry import FORMATS, PLAIN_TEXT
from h5store.preprocess.inputs.input import Input, ReadOptions
from h5store.preprocess.inputs.streams import COMPRESSED, decompressed, digest_of, is_binary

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
_HIDDEN = re.compile(r"(^|/)(\.[^/]|__pycache__/|__MACOSX/|~\$)")
_DOCUMENTATION = re.compile(
    r"(^|/)((readme|licen[cs]e|copying|notice|changelog|citation)(\.(md|txt|rst|cff))?"
    r"|(?-i:README|LICEN[CS]E)[-_.][\w.-]*(?<!json)(?<!jsonl)(?<!csv)(?<!parquet)(?<!gz))$",
    re.IGNORECASE,
)
_BOOKKEEPING = re.compile(
    r"(^|/)(_SUCCESS|_(common_)?metadata|dataset_infos?\.json|(md5|sha\d+)sums|thumbs\.db"
    r"|desktop\.ini)$|\.(md5|sha\d+|crc)$",
    re.IGNORECASE,
)
# What browsers and file managers add to the name of a copy.
_COPY_MARK = re.compile(r" ?\(((another )?copy|\d+)\)|( - |[ _-])copy( \d+)?|copy of | \d\b", re.I)
IMAGES = "Not read as records, being images"
_IMAGE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|svg)$", re.IGNORECASE)

# Why a file is left out, and how to have it read.
_NOT_DATA = [
    (_HIDDEN, "Left out as hidden", "To read hidden files too, pass --include '*,.*'."),
    (_DOCUMENTATION, "Left out as documentation", "To read them too, pass --include '*'."),
    (_BOOKKEEPING, "Left out as checksums or bookkeeping", ""),
    (_IMAGE, IMAGES, ""),
]


def suffix_of(name: str) -> str:
    """Return the suffix in lower case, looking past that of any compression."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSED else suffix


def has_data_suffix(name: str) -> bool:
    return suffix_of(name) in _BY_SUFFIX or suffix_of(name) in ARCHIVE_SUFFIXES


def format_by_name(name: str, options: ReadOptions) -> str | None:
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
    head = text.start_of(file, raw)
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


def wants_hidden(options: ReadOptions) -> bool:
    return any(_HIDDEN.search(pattern) for pattern in options.include or ())


def _matches(path: str, pattern: str) -> bool:
    """Match the end of a path. As in a shell, a wildcard does not match what is hidden."""
    if _HIDDEN.search(path) and not _HIDDEN.search(pattern):
        return False
    pattern = pattern.replace("**/", "").removeprefix("./")
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"*/{pattern}")


def reason_to_leave_out(path: str, options: ReadOptions) -> tuple[str, str] | None:
    """Return the reason and the advice, for a path from the top of its folder or archive."""
    if options.include:
        patterns = [pattern for pattern in options.include if _matches(path, pattern)]
        if not patterns:
            return "Left out by --include", ""
        if patterns != ["*"] or _DOCUMENTATION.search(path):
            return None
    for pattern, reason, advice in _NOT_DATA:
        if pattern.search(path):
            return reason, advice
    return None


class Contents:
    """The kinds of file in a folder or archive. Source code does not mix with data."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        self._name = name
        self._options = options
        self._files: defaultdict[str, list[Input]] = defaultdict(list)

    def add(self, file: Input) -> None:
        if self._options.format or file.format not in FORMATS:
            return
        suffix = suffix_of(file.name)
        if _has_columns(file):
            kind = "records"
        elif suffix in CODE_SUFFIXES:
            kind = "code"
        elif suffix in PROJECT_SUFFIXES:
            kind = "project"
        else:
            kind = "prose"
        self._files[kind].append(file)
        if self._files["records"] and self._files["code"]:
            raise self._mixed_with_code("records")

    def finish(self) -> None:
        code, prose = self._files["code"], self._files["prose"]
        if self._files["project"] and not code:
            raise unknown_suffix(self._files["project"][0].name)
        # A repository has some prose too, but more code.
        is_mostly_prose = len(prose) > len(code) or _size(prose) > _size(code)
        if code and is_mostly_prose and not self._options.include:
            raise self._mixed_with_code("prose")

    def _mixed_with_code(self, kind: str) -> UsageError:
        data, code = self._files[kind][0].name, self._files["code"][0].name
        return UsageError(
            f"{self._name} holds both {kind} ({data}) and source code ({code}). Choose with "
            f"--include '*{_ending(data)}' or --include '*{_ending(code)}', or read every file "
            "as a document with --format text."
        )


def _has_columns(file: Input) -> bool:
    return file.format in FORMATS and FORMATS[file.format].has_columns


def _size(files: list[Input]) -> int:
    return sum(file.size for file in files)


def _ending(name: str) -> str:
    """Return a name's suffix, with that of any compression."""
    suffix = suffix_of(name)
    return name[name.lower().rindex(suffix) :] if suffix else os.path.basename(name)


def refuse_held_out_files(files: list[Input]) -> None:
    """Refuse files named for testing beside files for training, unless --include names them."""
    if len(files) < 2 or files[0].options.mixes_splits:
        return
    if any(suffix_of(file.name) in CODE_SUFFIXES for file in files):
        return
    start = os.path.commonprefix([file.name for file in files]).rfind("/") + 1
    words = [words_of(file.name[start:]) for file in files]
    folders = [words_of(os.path.dirname(file.name[start:])) for file in files]
    # The names of the training files and folders, with None in place of that word.
    training = {_without(one, TRAINING) for one in words + folders if TRAINING.intersection(one)}
    held_out, names = {}, set(map(tuple, words))
    for file, name, folder in zip(files, words, folders, strict=True):
        split = next((word for word in name if word in HELD_OUT), None)
        if not split or TRAINING.intersection(name):
            continue
        # In the title of a text, the word may mean something else.
        has_a_twin = tuple(word for word in name if word != split) in names
        is_a_table_of_it = _has_columns(file) and (training or name[0] == split or has_a_twin)
        if is_a_table_of_it or training & {_without(name, HELD_OUT), _without(folder, HELD_OUT)}:
            held_out[file.name] = split
    named = words_of(" ".join(files[0].options.include or ()))
    unasked = [name for name, split in held_out.items() if split not in named]
    if unasked and len(held_out) < len(files):
        other = next(file.name for file in files if file.name not in held_out)
        chosen = _pattern_for("train", other[start:])
        both = {_pattern_for(split, name[start:]) for name, split in held_out.items()}
        both.add(f"*{_ending(other)}")
        raise UsageError(
            f"{unasked[0]} is named as test or validation data, and would be mixed with the "
            "training data. Name only the training files, or choose them as in --include "
            f"'{chosen}'. To read it too, name it there: --include '{','.join(sorted(both))}'."
        )


def _pattern_for(word: str, path: str) -> str:
    """Return what --include takes for the word as this path spells it, or else for the path."""
    spelled = re.search(word, path, re.IGNORECASE)
    return f"*{spelled[0]}*" if spelled else path


def _without(words: list[str], left_out: set[str]) -> tuple[str | None, ...]:
    return tuple(None if word in left_out else word for word in words)


def refuse_copies(files: list[Input]) -> None:
    """Refuse a file beside itself in another compression or format, its backup or its archive."""
    names = sorted(file.name for file in files)
    seen: dict[tuple[str, str], str] = {}
    for file in files:
        suffix = suffix_of(file.name)
        stem = file.name.removesuffix(_ending(file.name))
        is_archive = file.format == ARCHIVE
        holds_records = is_archive or _has_columns(file)
        if holds_records and has_data_suffix(stem):  # `a.jsonl.bak`, `a.csv.zip`
            stem = stem.removesuffix(_ending(stem))
        first = seen.setdefault((stem, "" if holds_records else suffix), file.name)
        next_name = names[bisect(names, f"{stem}/") % len(names)]
        if is_archive and next_name.startswith(f"{stem}/"):
            first = next_name  # the folder that it was unpacked into
        if first == file.name or not suffix:
            continue
        both = [f"*{_ending(first)}", f"*{_ending(file.name)}"]
        if not set(both) <= set(file.options.include or ()):
            # --include looks inside an archive, so it cannot leave one out.
            has_archive = is_archive or is_plain_archive(first)
            choice = (
                "move the other away" if has_archive else f"choose it with --include '{both[0]}'"
            )
            raise UsageError(
                f"{first} and {file.name} seem to be one file in two forms, which would be read "
                f"twice. Name one, or {choice}. If they differ, pass --include '{','.join(both)}'."
            )


def refuse_saved_twice(files: list[Input]) -> None:
    """Refuse `a (1).jsonl` or `a copy.jsonl` beside an `a.jsonl` of the same bytes."""
    alike: defaultdict[tuple[str, int], list[Input]] = defaultdict(list)
    for file in files:
        alike[_COPY_MARK.sub("", file.name), file.size].append(file)
    for group in (group for (_, size), group in alike.items() if size and len(group) > 1):
        seen: dict[str, str] = {}
        for file in group:
            first = seen.setdefault(digest_of(file), file.name)
            if first != file.name:
                raise UsageError(
                    f"{first} and {file.name} have the same bytes, which would be read twice. "
                    "Name one, or move the other away."
                )


def is_plain_archive(path: str) -> bool:
    return suffix_of(path) in ARCHIVE_SUFFIXES and not _HIDDEN.search(path)
