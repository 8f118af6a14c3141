"""Parquet and Arrow."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from h5store.preprocess.sources.inputs import MB, Input, Reader, Record
from h5store.preprocess.sources.streams import decompressed, joined, opened, span

Span = tuple[int, int]


class Parts(NamedTuple):
    """Where a file's row groups or batches lie, and the bytes that all of them need."""

    spans: list[Span]
    shared: bytes


def unpadded(value: Any) -> Any:
    """Drop the nulls that give every struct of a column the same fields."""
    if isinstance(value, dict) and value.keys() != {"bytes", "path"}:
        return {key: unpadded(item) for key, item in value.items() if item is not None}
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
        return [unpadded(item) for item in value]
    return value


def _restored(value: Any, kind: Any) -> Any:
    """Give maps and JSON cells, which Arrow hands over as pairs and strings, their own shape."""
    if value is None:
        return None
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if hasattr(kind, "item_type"):
        return {key: _restored(item, kind.item_type) for key, item in value}
    if isinstance(value, dict):
        return {key: _restored(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list):
        return [_restored(item, kind.value_type) for item in value]
    return value


def _cells(column: Any) -> list[Any]:
    kind = str(column.type)
    try:
        cells: list[Any] = column.to_pylist()
    except (ValueError, OverflowError):  # such as a time that Python's datetime cannot hold
        cells = column.cast("string").to_pylist()
    if "struct<" in kind:
        cells = [unpadded(cell) for cell in cells]
    if "map<" in kind or "arrow.json" in kind:
        cells = [_restored(cell, column.type) for cell in cells]
    return cells


def batch_records(batches: Iterable[Any]) -> Iterator[Record]:
    for batch in batches:
        names = batch.schema.names
        step = max(1, min(1024, len(batch) * MB // (batch.nbytes or 1)))
        for start in range(0, len(batch), step):
            columns = [_cells(column) for column in batch.slice(start, step).columns]
            for row in zip(*columns, strict=True):
                yield dict(zip(names, row, strict=True))


def _parquet(file: Input, raw: BinaryIO) -> Any:
    import pyarrow.parquet

    stream = decompressed(file, raw)
    return pyarrow.parquet.ParquetFile(
        raw if stream is raw else pyarrow.BufferReader(stream.read()),
        buffer_size=MB,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _arrow(file: Input, raw: BinaryIO) -> tuple[Any, Iterable[Any]]:
    import pyarrow.ipc

    has_footer = decompressed(file, raw).read(6) == b"ARROW1"
    stream = decompressed(file, raw)
    if not has_footer:
        reader = pyarrow.ipc.open_stream(stream)
        return reader.schema, reader
    reader = pyarrow.ipc.open_file(raw if stream is raw else stream.read())
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _numbered(batches: Iterable[Any]) -> Reader:
    number = 0
    for number, record in enumerate(batch_records(batches), 1):
        yield number, record
    return number


def read_parquet(file: Input, raw: BinaryIO, groups: range | None = None) -> Reader:
    parquet = _parquet(file, raw)

    def batches() -> Iterator[Any]:
        for index in groups or range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            rows = max(1, min(1024, group.num_rows * MB // (group.total_byte_size or 1)))
            yield from parquet.iter_batches(rows, row_groups=[index], use_threads=False)

    return _numbered(batches())


def read_arrow(file: Input, raw: BinaryIO) -> Reader:
    return _numbered(_arrow(file, raw)[1])


def read_arrow_span(file: Input, raw: BinaryIO, schema: bytes, where: Span) -> Reader:
    import pyarrow.ipc

    chunks = (chunk for part in ([schema], span(file, raw, *where)) for chunk in part)
    return _numbered(pyarrow.ipc.open_stream(joined(chunks)))


def parquet_parts(file: Input, raw: BinaryIO) -> Parts:
    parquet, spans = _parquet(file, raw), []
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        columns = [group.column(index) for index in range(group.num_columns)]
        starts = [c.dictionary_page_offset or c.data_page_offset for c in columns]
        ends = [at + c.total_compressed_size for at, c in zip(starts, columns, strict=True)]
        spans.append((min(starts), max(ends)))
    return Parts(spans, parquet.schema_arrow.serialize().to_pybytes())


def arrow_parts(file: Input, raw: BinaryIO) -> Parts:
    """Find the batches of a local file; none if they cannot be read apart."""
    import pyarrow.ipc

    schema, spans = _arrow(file, raw)[0], []
    if file.filesystem is not None or "dictionary<" in str(schema):
        return Parts([], b"")
    with pyarrow.memory_map(file.path) as mapped:  # mapped, so that bodies are passed over unread
        mapped.seek(8 if mapped.read(6) == b"ARROW1" else 0)
        start = mapped.tell()
        try:
            for message in pyarrow.ipc.MessageReader.open_stream(mapped):
                if message.type == "record batch":
                    spans.append((start, mapped.tell()))
                start = mapped.tell()
        except (OSError, pyarrow.ArrowException):  # reading it whole will tell if it is damaged
            return Parts([], b"")
    return Parts(spans, schema.serialize().to_pybytes())


def class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """Pick the ClassLabel columns from the datasets library's description of its columns."""
    return {
        column: list(feature["names"])
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def stored_class_names(file: Input) -> dict[str, list[str]]:
    with opened(file) as raw:
        is_parquet = file.format == "parquet"
        schema = _parquet(file, raw).schema_arrow if is_parquet else _arrow(file, raw)[0]
        described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        return class_names(described.get("info", {}).get("features") or {})
