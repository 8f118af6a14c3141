"""Formats, and files as people really save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from h5store.errors import DataError, RecordError
from h5store.preprocess.inputs import streams
from h5store.preprocess.inputs.finding import find_inputs
from h5store.preprocess.inputs.formats import json as json_files
from h5store.preprocess.inputs.input import ReadOptions
from h5store.preprocess.inputs.reading import records

TEXTS = ["null", "NA", "007", 'Café, "au" lait; x', "a\u2028b\u2029c\x85d", "two\nlines", "日本語"]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CODECS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}


def table(delimiter):
    out = io.StringIO()
    writer = csv.DictWriter(out, ["id", "text"], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return out.getvalue()


@pytest.fixture
def numbered(tmp_path):
    def read(name, content=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (input,) = find_inputs(tmp_path / name, ReadOptions(**options))
        return list(records(input))

    return read


@pytest.fixture
def read(numbered):
    return lambda *args, **options: [record for _, record in numbered(*args, **options)]


LAYOUTS = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "no-suffix": LINES,
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"data": ROWS}),
    "wrapped-pretty.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.csv": table(","),
    "semicolons.csv": table(";"),
    "old-excel.csv": table(",").replace("\n", "\r").replace("two\r", "two\n"),
    "tabs.csv": table("\t"),
    "tabs.tsv": table("\t"),
    "title.csv": "Export, 2024\n\n" + table(","),
    "padded-title.csv": "sep=;\nExport;\n;\n" + table(";"),
    "spaces.csv": table(",").replace("id,text", " id , text "),
}
SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "unnamed-gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_untidy_files_give_the_same_records(read, name):
    for how, save in SAVED.items():
        if (name, how) != ("old-excel.csv", "crlf"):
            assert read(name, save(LAYOUTS[name])) == ROWS, how


@pytest.mark.parametrize("suffix", CODECS)
def test_archives_are_read_through_every_member_or_refused(read, suffix):
    name, member = f"a.jsonl.{suffix}", CODECS[suffix](LINES.encode())
    assert read(name, member * 3) == ROWS * 3
    for damaged in [member[:cut] for cut in range(len(member))] + [member + member[:-3]]:
        with pytest.raises(DataError, match=name):
            read(name, damaged)
    with pytest.raises(DataError, match=name):
        read(name, member + b"junk" + member[4:])


def test_bad_lines_are_reported_one_by_one(numbered):
    content = b'{"text": "cut\n{"text": "\\ud800"}\n\n[1]\n"bare"\n{"text": "\xe9"}\n{"text": null}'
    found = dict(numbered("a.jsonl", content))
    bad = {line: error.reason for line, error in found.items() if isinstance(error, RecordError)}
    assert bad == {1: "broken JSON", 4: "not an object", 6: "not UTF-8"}
    assert [found[line] for line in (2, 5, 7)] == [{"text": t} for t in ("\ud800", "bare", None)]


@pytest.mark.parametrize("shape", ["{}\n{}", "[{},{}]"])
def test_odd_numbers_do_not_reject_a_record(read, shape):
    odd = '{"text": "a", "x": NaN, "y": -Infinity, "z": 1e999, "n": ' + "9" * 500 + "}"
    first, second = read("a.json", shape.format(odd, json.dumps({"call": {"wei": 10**25 + 1}})))
    assert first["text"] == "a"
    assert second == {"call": {"wei": 10**25 + 1}}


@pytest.mark.parametrize("indent", [None, 2])
def test_one_conversation_is_not_taken_for_a_wrapper(read, indent):
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    assert read("a.json", json.dumps(chat, indent=indent)) == [chat]


def test_records_are_numbered_by_the_line_where_they_start(numbered):
    def starts(*args, **options):
        return [line for line, _ in numbered(*args, **options)]

    assert starts("a.json", json.dumps(ROWS[:3], indent=1)) == [2, 6, 10]
    assert starts("a.json", json.dumps(ROWS[:3])) == [1, 2, 3]
    assert starts("a.csv", 'text\n"a\nb"\n\nc\n') == [2, 5]
    assert starts("a.txt", "\na\nb\n\n\nc", text_unit="paragraph") == [2, 6]


def test_an_array_cut_anywhere_is_an_error(read):
    whole = json.dumps(ROWS[:3], indent=1)
    for cut in range(1, len(whole)):
        with pytest.raises(DataError, match=r"a\.json, line \d+: the JSON is broken"):
            read("a.json", whole[:cut])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(st.lists(st.dictionaries(st.text(), JSON, max_size=3), max_size=4), st.integers(1, 40))
def test_arrays_parse_alike_wherever_the_window_ends(numbered, monkeypatch, rows, window):
    monkeypatch.setattr(json_files, "MB", window)
    content = json.dumps(rows, indent=1, ensure_ascii=window % 2)
    assert [record for _, record in numbered("a.json", content)] == rows


@pytest.mark.parametrize("depth", [201, 900, 100_000])
def test_nesting_is_limited(read, depth):
    def nested(levels):
        return '{"a":' + "[" * (levels - 1) + "]" * (levels - 1) + "}\n"

    good, bad = read("a.jsonl", nested(200) + nested(depth))
    assert good == json.loads(nested(200))
    assert "200 levels" in str(bad)


def test_record_size_is_limited(read, monkeypatch):
    monkeypatch.setattr(streams, "MAX_RECORD", 50)
    with pytest.raises(DataError, match=r"a\.jsonl: a record is larger"):
        read("a.jsonl", json.dumps({"text": "x" * 50}))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_a_long_document_comes_whole(read, name):
    text = "é word" * 500_000
    record = json.dumps({"text": text}, ensure_ascii=False)
    content = {"a.jsonl": record, "a.json": f"[{record}]", "a.csv": f"text\n{text}"}.get(name, text)
    assert read(name, content) == [{"text": text}]


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "text\nCafé"), ("a.json", '["Café"]'), ("a.txt", "Café")]
)
def test_an_unknown_encoding_names_the_flag(read, name, content):
    with pytest.raises(DataError, match="--encoding"):
        raise read(name, content.encode("cp1252"))[0]
    assert read(name, encoding="cp1252") == [{"text": "Café"}]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("file", ["a\u2028b\n c\n \n\nnull\x85\n"]),
        ("paragraph", ["a\u2028b\n c", "null\x85"]),
        ("line", ["a\u2028b", " c", "null\x85"]),
    ],
)
def test_text_units(read, unit, expected):
    for how, save in SAVED.items():
        found = read("a.txt", save("a\u2028b\n c\n \n\nnull\x85\n"), text_unit=unit)
        assert found == [{"text": text} for text in expected], how


def test_unquoted_commas_are_reported_not_cut_off(read):
    found = read("a.csv", "text\nHello, world\nGood, bye\nfine\n")
    assert [type(record) for record in found] == [RecordError, RecordError, dict]
    assert read("a.csv", delimiter="tab")[0] == {"text": "Hello, world"}


def test_quotes_in_a_tsv_may_be_plain_text(read):
    texts = ['"No," he said', '"open', "plain", 'a "b" c']
    content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert [record["text"] for record in read("a.tsv", content)] == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [('text\na\n"cut\nhere', "line 3: a quote opens"), ("text,text\na,b", "named 'text'")],
)
def test_a_broken_table_is_an_error(read, content, message):
    with pytest.raises(DataError, match=message):
        read("a.csv", content)


def test_null_padding_is_dropped_at_any_depth(read, tmp_path):
    rows = [
        {"note": None, "tools": [{"name": "a", "parameters": {"city": {"type": "string"}}}]},
        {"note": "x", "tools": [{"parameters": {"days": {"maximum": 3}}}]},
    ]
    data = pa.Table.from_pylist(rows)
    pq.write_table(data, tmp_path / "a.parquet")
    for name, new in [("file.arrow", pa.ipc.new_file), ("no-suffix", pa.ipc.new_stream)]:
        with new(tmp_path / name, data.schema) as writer:
            writer.write_table(data)
    for name in ("a.parquet", "file.arrow", "no-suffix"):
        assert read(name) == rows
        whole = (tmp_path / name).read_bytes()
        assert read(f"{name}.gz", gzip.compress(whole)) == rows
        with pytest.raises(DataError, match=name):
            read(name, whole[:-30])


def test_maps_and_json_cells_come_as_objects(read, tmp_path):
    columns = {
        "map": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
        "json": pa.array(['{"default": null}'], pa.json_()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert read("a.parquet") == [{"map": {"a": 1}, "json": {"default": None}}]


def test_a_line_may_hold_many_brackets_but_not_nest_deeply(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(f'{{"a": {[[]] * 300}}}\n{{"a": {"[" * 300}{"]" * 300}}}\n')
    [(_, wide), (_, deep)] = records(find_inputs(path, ReadOptions())[0])
    assert wide == {"a": [[]] * 300} and deep.reason == "nested too deeply"
