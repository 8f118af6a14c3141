"""Parquet and Arrow files, and Arrow's batches as records of plain Python values."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import unquote

from h5store.errors import first_line
from h5store.preprocess.inputs.formats import text
from h5store.preprocess.inputs.input import (
    MB,
    BadCell,
    Input,
    Reader,
    Record,
    Section,
    refuse_repeated_names,
)
from h5store.preprocess.inputs.streams import decompressed, section_chunks, stream_of

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

_MOST_ROWS = 1024  # converted at once
_WIDENED = {"halffloat": "float16", "float": "float32", "uint64": "uint64"}  # by Arrow's names
_FILE_MAGIC = b"ARROW1"  # an IPC stream has none, and no footer


def without_padding(value: object) -> object:
    """Drop the nulls that give every struct of a column the same fields."""
    if isinstance(value, dict) and value.keys() != {"bytes", "path"}:
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
        return [without_padding(item) for item in value]
    return value


def _object(pairs: list[tuple[object, object]]) -> dict[object, object]:
    joined = dict(pairs)
    if len(joined) < len(pairs):
        for key, value in pairs:
            if joined[key] != value:
                raise ValueError(f"the key {key!r} appears twice, with different values")
    return joined


def _with_objects(value: Any, arrow_type: "pa.DataType") -> Any:
    """Turn maps and JSON cells, which Arrow hands over as pairs and strings, into objects."""
    if value is None:
        return None
    if getattr(arrow_type, "extension_name", "") == "arrow.json":
        return json.loads(value, object_pairs_hook=_object)
    if hasattr(arrow_type, "item_type"):
        return _object([(key, _with_objects(item, arrow_type.item_type)) for key, item in value])
    if isinstance(value, dict):
        return {key: _with_objects(item, arrow_type.field(key).type) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_objects(item, arrow_type.value_type) for item in value]
    return value


def _converted(column: "pa.Array") -> list[object]:
    type_name = str(column.type)
    try:
        cells: list[object] = column.to_pylist()
    except (ValueError, OverflowError):
        if not type_name.startswith(("time", "date", "duration")):
            raise
        cells = column.cast("string").to_pylist()  # Python's datetime cannot hold it
    if "struct<" in type_name:
        cells = [without_padding(cell) for cell in cells]
    if "map<" in type_name or "arrow.json" in type_name:
        cells = [_with_objects(cell, column.type) for cell in cells]
    return cells


def _cells(name: str, column: "pa.Array") -> list[object]:
    """Convert a column, and narrow any failure down to its cells."""
    try:
        return _converted(column)
    except (ValueError, OverflowError, KeyError, NotImplementedError) as error:
        if len(column) == 1:
            message = f"the cell in {name!r} cannot be read ({first_line(error)})"
            return [BadCell(message, "bad cell")]
    half = len(column) // 2
    return _cells(name, column.slice(0, half)) + _cells(name, column.slice(half))


def rows_at_once(rows: int, size: int) -> int:
    """Return how many rows make about a megabyte, given the size of all of them."""
    return max(1, min(_MOST_ROWS, rows * MB // (size or 1)))


def batch_records(batches: Iterable["pa.RecordBatch"]) -> Iterator[Record]:
    for batch in batches:
        names = batch.schema.names
        step = rows_at_once(len(batch), batch.nbytes)
        for start in range(0, len(batch), step):
            columns = map(_cells, names, batch.slice(start, step).columns)
            for row in zip(*columns, strict=True):
                yield dict(zip(names, row, strict=True))


def described(input: Input, schema: "pa.Schema") -> Input:
    """Return an input with the classes and the types of numbers that its schema declares."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    class_names = {
        column: list(feature["names"])
        for column, feature in (about.get("info", {}).get("features") or {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    return replace(input, class_names=class_names, number_types=dict(_number_types(schema, "")))


def _number_types(fields: Iterable["pa.Field"], prefix: str) -> Iterator[tuple[str, str]]:
    for field in fields:
        path, kind = prefix + field.name.strip().lower(), field.type
        while hasattr(kind, "value_type"):  # a list
            kind = kind.value_type
        if str(kind).startswith("struct<"):
            yield from _number_types(kind, f"{path}.")
        elif str(kind) in _WIDENED:
            yield path, _WIDENED[str(kind)]


def _seekable(file: Input, raw: BinaryIO) -> "BinaryIO | pa.BufferReader":
    """Return the content, in memory if it is compressed or in an archive."""
    import pyarrow

    stream = decompressed(file, raw)
    return raw if stream is raw and file.path else pyarrow.BufferReader(stream.read())


def _open_parquet(file: Input, raw: BinaryIO) -> "ParquetFile":
    import pyarrow.parquet

    if file.size < 1024:  # and so costs no request of its own
        text.refuse_stand_ins(file, decompressed(file, raw).read(64))
    parquet = pyarrow.parquet.ParquetFile(
        _seekable(file, raw), buffer_size=MB, pre_buffer=False, page_checksum_verification=True
    )
    refuse_repeated_names(file.name, parquet.schema_arrow.names)
    return parquet


def _open_arrow(file: Input, raw: BinaryIO) -> tuple["pa.Schema", Iterable["pa.RecordBatch"]]:
    """Return the schema and the batches."""
    import pyarrow.ipc

    head = decompressed(file, raw).read(64)
    text.refuse_stand_ins(file, head)
    if head.startswith(_FILE_MAGIC):
        reader = pyarrow.ipc.open_file(_seekable(file, raw))
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = pyarrow.ipc.open_stream(decompressed(file, raw))
    refuse_repeated_names(file.name, reader.schema.names)
    return reader.schema, batches


def _numbered(batches: Iterable["pa.RecordBatch"]) -> Reader:
    number = 0
    for number, record in enumerate(batch_records(batches), 1):
        yield number, record
    return number


def read_parquet(file: Input, raw: BinaryIO, section: Section | None = None) -> Reader:
    parquet = _open_parquet(file, raw)
    row_groups = section and section.row_groups

    def batches() -> Iterator["pa.RecordBatch"]:
        for index in row_groups or range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            rows = rows_at_once(group.num_rows, group.total_byte_size)
            yield from parquet.iter_batches(rows, row_groups=[index], use_threads=False)

    skipped = range(row_groups.start if row_groups else 0)
    first_row = sum(parquet.metadata.row_group(index).num_rows for index in skipped)
    partition, indexes = _partition(file.name), _range_indexes(parquet)
    number = 0
    for number, record in enumerate(batch_records(batches()), 1):
        for name, values in indexes.items():
            record.setdefault(name, values[first_row + number - 1])
        for name, value in partition.items():
            record.setdefault(name, value)
        yield number, record
    return number


def _partition(path: str) -> Record:
    """Return the columns that folders such as `lang=en` stand for."""
    columns: Record = {}
    for name, cell in re.findall(r"([^/=]+)=([^/]*)/", path):
        is_number = re.fullmatch(r"[0-9]{1,2}|-?[1-9][0-9]{0,17}", cell)  # month=09, not zip=01234
        value = int(cell) if is_number else unquote(cell)
        columns[unquote(name)] = None if cell == "__HIVE_DEFAULT_PARTITION__" else value
    return columns


def _range_indexes(parquet: "ParquetFile") -> dict[str, range]:
    """Return a data frame's named index, where pandas stored only its bounds."""
    indexes = {}
    for index in (parquet.schema_arrow.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index.get("name"):
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == parquet.metadata.num_rows:  # else it describes the whole data set
                indexes[index["name"]] = values
    return indexes


def read_arrow(file: Input, raw: BinaryIO) -> Reader:
    return _numbered(_open_arrow(file, raw)[1])


def read_arrow_section(file: Input, raw: BinaryIO, section: Section) -> Reader:
    import pyarrow.ipc

    return _numbered(pyarrow.ipc.open_stream(stream_of(section_chunks(file, raw, section))))


def _sections(
    file: Input, spans: list[tuple[int, int]], schema: "pa.Schema", target: int
) -> list[Section] | None:
    """Join the byte spans of row groups or batches into sections of at least `target` bytes."""
    if len(spans) < 2 or spans != sorted(spans):
        return None
    if len(spans) < 8 and max(end - start for start, end in spans) > 4 * target:
        return None  # too few to keep the workers busy
    serialized = schema.serialize().to_pybytes()
    origin = spans[0][0]
    sections = []
    first = covered = 0
    for stop, (_, end) in enumerate(spans, 1):
        start = spans[first][0]
        is_last = stop == len(spans)
        if end - start >= target or is_last:
            reached = file.size if is_last else end
            size = reached - covered
            sections.append(Section(start, end, size, origin, serialized, range(first, stop)))
            first, covered = stop, reached
    return sections


def split_parquet(file: Input, raw: BinaryIO, target: int) -> list[Section] | None:
    if decompressed(file, raw) is not raw:
        return None
    parquet = _open_parquet(file, raw)
    spans = []
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        starts, ends = [], []
        for column in map(group.column, range(group.num_columns)):
            starts.append(column.dictionary_page_offset or column.data_page_offset)
            ends.append(starts[-1] + column.total_compressed_size)
        spans.append((min(starts), max(ends)))
    sections = _sections(file, spans, parquet.schema_arrow, target)
    return sections and [
        replace(one, rows=sum(parquet.metadata.row_group(n).num_rows for n in one.row_groups or ()))
        for one in sections
    ]


def split_arrow(file: Input, raw: BinaryIO, target: int) -> list[Section] | None:
    import pyarrow.ipc

    if file.filesystem is not None or decompressed(file, raw) is not raw:
        return None
    schema, _ = _open_arrow(file, raw)
    if "dictionary<" in str(schema):  # its batches need the messages before them
        return None
    spans = []
    with pyarrow.memory_map(file.path) as mapped:  # mapped, so that bodies are passed over unread
        mapped.seek(8 if mapped.read(6) == _FILE_MAGIC else 0)
        start = mapped.tell()
        try:
            for message in pyarrow.ipc.MessageReader.open_stream(mapped):
                if message.type == "record batch":
                    spans.append((start, mapped.tell()))
                start = mapped.tell()
        except (OSError, pyarrow.ArrowException):  # reading it whole will tell if it is damaged
            return None
    return _sections(file, spans, schema, target)


def describe_parquet(file: Input, raw: BinaryIO) -> Input:
    return described(file, _open_parquet(file, raw).schema_arrow)


def describe_arrow(file: Input, raw: BinaryIO) -> Input:
    return described(file, _open_arrow(file, raw)[0])
