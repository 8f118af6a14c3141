"""Each file is read, or named in the summary. A refusal gives advice that works."""

import gzip
import http.server
import io
import itertools
import json
import os
import re
import tarfile
import threading
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from buckets import WebServer, short_waits
from hypothesis import given
from hypothesis import strategies as st
from made import targets

from h5store.errors import DataError, UsageError
from h5store.inspection.description import describe
from h5store.preprocess import prepare
from h5store.preprocess.inputs.finding import find_inputs
from h5store.preprocess.inputs.input import BadCell, ReadOptions
from h5store.preprocess.inputs.reading import records

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TURNS = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Yes."}]
ROWS = [{"text": "one"}, {"text": "two"}]
LINES = '{"text": "one"}\n{"text": "two"}\n'
OUTPUTS = (f"store-{number}" for number in itertools.count())


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def build(source, **settings):
    options = {"tokenizer": "bytes", "seq_len": 96, "packing": "none", "workers": 1}
    return prepare(source, next(OUTPUTS), progress=False, **options | settings)


def texts(store):
    rows = (store[row]["input_ids"][: store[row]["length"]] for row in range(len(store)))
    return [bytes(ids[ids < 256].tolist()).decode() for ids in rows]


def read(source, **options):
    inputs = find_inputs(source, ReadOptions(**options))
    return [record for input in inputs for _, record in records(input)]


def said(store, kind):
    """Return the summary's lines of one kind that are about files."""
    lines = describe(store.info()).splitlines()
    return "\n".join(line for line in lines if line.startswith(kind) and " file" in line)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS, "documents": [{"text": "A passage."}]},
        {"instruction": "Add.", "instances": [{"input": "1 1", "output": "2"}]},
        {"question": "Why?", "answer": "So.", "examples": [{"text": "no"}]},
        {"conversation": [{"human": "Hi.", "assistant": "Hello."}]},
    ],
)
def test_a_lone_record_is_not_replaced_by_its_list(record, indent):
    write("data/a.jsonl", LINES)
    write("data/b.jsonl", json.dumps(record, indent=indent))
    assert read("data") == [*ROWS, record]


def test_a_wrapper_loses_no_other_list_in_silence():
    write("a.json", {"data": ROWS, "test": [{"text": "held"}]})
    with pytest.raises(DataError, match=r"data, test. Pass --json-field"):
        build("a.json")
    assert texts(build("a.json", json_field="test")) == ["held"]
    write("b.json", {"train": ROWS, "test": [{"text": "held"}]})
    with pytest.raises(DataError, match=r"train, test. Pass --json-field"):
        build("b.json")
    assert texts(build("b.json", json_field="train")) == ["one", "two"]
    with pytest.raises(DataError, match=r"no 'dev'.*train, test"):
        build("b.json", json_field="dev")
    harmless = build(write("c.json", {"version": 2, "data": ROWS}))
    assert "Only the list 'data'" in said(harmless, "note")
    pages = json.dumps({"page": {"hits": ROWS}}) + "\n"
    assert read(write("d.jsonl", pages * 2), json_field="page.hits") == ROWS * 2


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "ok", "id": 1, "id": 2}\n{"text": "a", "text": "b"}\n',
        '{"text": "ok", "text": "ok"}\n{"text" : "a", "te\\u0078t"\t: "b"}\n',
        '[{"text": "ok", "meta": {"a": 1, "a": 2}},\n{"text": "a", "text": "b"}]',
        '{"data": [{"text": "ok"}, {"text": "a", "text": "b"}]}',
    ],
)
def test_a_duplicate_key_spoils_a_record_only_if_it_is_used(content):
    with pytest.raises(DataError, match="line 2: the key 'text' appears twice"):
        build(write("a.json", content))
    assert texts(build("a.json", on_error="skip")) == ["ok"]


def test_duplicate_keys_are_found_in_turns_and_wrappers():
    line = json.dumps({"messages": TURNS}) + "\n"
    write("a.jsonl", line + line.replace('"role": "user"', '"role": "system", "role": "user"'))
    with pytest.raises(DataError, match="line 2: the key 'role' appears twice"):
        build("a.jsonl")
    with pytest.raises(DataError, match="'data' appears twice"):
        build(write("b.json", '{"data": [{"text": "a"}], "data": [{"text": "b"}]}'))


TRICKY = st.text('\\": a', max_size=5)


@given(st.lists(st.tuples(TRICKY, TRICKY), max_size=4), st.sampled_from([0, 1, 40]))
def test_no_spelling_hides_a_duplicate_key(pairs, spaces):
    body = ",".join(f"{json.dumps(key)}{' ' * spaces}:{json.dumps(value)}" for key, value in pairs)
    *_, record = read(write("a.jsonl", f"{LINES}{{{body}}}\n"))
    for key, _ in pairs:
        values = {value for other, value in pairs if other == key}
        assert isinstance(record[key], BadCell) if len(values) > 1 else {record[key]} == values


def test_a_bare_list_of_turns_is_a_conversation():
    line = json.dumps(TURNS) + "\n"
    write("data/a.jsonl", line * 2)
    write("data/b.jsonl", line)
    write("data/c.json", [TURNS])
    write("data/d.json", json.dumps(TURNS, indent=1) * 2)
    assert read("data") == read([TURNS] * 6) == [{"messages": TURNS}] * 6
    assert "Yes." in str(targets(build("data"), 5))
    assert read(write("e.json", TURNS)) == read("e.json", json_field=".") == [{"messages": TURNS}]


def test_quotes_do_not_swallow_the_rows_of_a_tsv():
    cells = ["calm", '"Too long.', "Too loud.", 'Loved the end."', "flat"]
    write("a.tsv", "id\ttext\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(cells)))
    with pytest.raises(DataError, match=r"line 3: .* closes on line 5.*--quoting none"):
        build("a.tsv", on_error="skip")
    assert texts(build("a.tsv", quoting="none")) == cells
    assert len(build("a.tsv", quoting="csv")) == 3
    code = "def f():\n\treturn 1"
    assert texts(build(write("b.tsv", f'id\ttext\n1\t"{code}"\n'))) == [code]


def test_a_flag_names_the_columns_of_a_table_with_no_header():
    write("a.csv", '"3","Rain due","It will pour."\n"4","text","Sun follows."\n"5","x","End."\n')
    store = build("a.csv", column_names="id,title,text")
    assert texts(store) == ["It will pour.", "Sun follows.", "End."]
    write("b.csv", "3;It will pour.\n4;Sun follows.\n")
    with pytest.raises(DataError, match="--column-names"):
        build("b.csv")
    with pytest.raises(DataError, match="line 1 is a header"):
        build(write("d.csv", "id,content\n1,one\n"), column_names="id,text")
    assert texts(build("b.csv", column_names=["id", "text"])) == ["It will pour.", "Sun follows."]
    assert read(write("c.csv", "text\none\ntwo"), column_names="text") == ROWS


def test_a_broken_first_row_is_not_taken_for_a_header():
    with pytest.raises(DataError, match="line 1: badly quoted"):
        build(write("a.csv", '1,"a"b\n2,c\n'), column_names="id,text")


@pytest.mark.parametrize("flag", [{"quoting": "none"}, {"column_names": "a"}, {"json_field": "a"}])
def test_a_flag_for_another_format_is_refused(flag):
    with pytest.raises(UsageError, match="no input is one"):
        build(write("a.txt", "Words."), **flag)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_markdown_fence_is_named_as_the_cause(name):
    content = LINES if name == "a.jsonl" else json.dumps({"data": ROWS}) + "\n"
    with pytest.raises(DataError, match=r"line 1: .*Markdown fence"):
        build(write(name, f"```json\n{content}```\n"))


def test_the_advice_for_unknown_columns_leads_to_pairs_with_classes():
    write("a.tsv", "Same\t#A id\t#A text\t#B text\n1\t7\tHi.\tHello.\n0\t8\tUp.\tBlue.\n")
    with pytest.raises(DataError, match=r"--label-column.*--pair-column"):
        build("a.tsv")
    store = build("a.tsv", text_column="#A text", pair_column="#B text", label_column="Same")
    assert texts(store) == ["Hi.Hello.", "Up.Blue."]
    assert [int(store[row]["label"]) for row in range(2)] == [1, 0]


def test_rows_of_a_table_that_are_left_out_are_named():
    store = build(write("a.csv", "Export\n\nid;text\n1;one\nid;text\n2;two\n"))
    assert texts(store) == ["one", "two"]
    for words in ("title above", "repeat the header"):
        assert words in said(store, "note")


@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_a_few_nuls_do_not_make_utf_16(encoding):
    text = "a\0b\0 and then plain text."
    assert texts(build(write("a.txt", text), encoding=encoding)) == [text]


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<u4"])
@pytest.mark.parametrize("settings", [{"format": "text"}, {"format": "csv"}, {}])
def test_token_ids_are_not_taken_for_text(dtype, settings):
    ids = np.random.default_rng(0).zipf(1.2, 3000) % 50_000
    write("a.bin", np.concatenate([[72, 105], ids]).astype(dtype).tobytes())
    with pytest.raises((DataError, UsageError), match=r"a\.bin.*(binary data|is not JSON)"):
        build("a.bin", **settings)


@pytest.mark.parametrize("name", ["a.warc", "a.warc.wet.gz", "a.txt", "crawl"])
def test_a_warc_file_is_refused_with_no_advice_to_read_its_headers(name):
    content = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 2\r\n\r\nHi\r\n\r\n"
    with pytest.raises(DataError, match=r"WARC file.*Extract") as refusal:
        build(write(name, gzip.compress(content) if name.endswith("gz") else content))
    assert "--format" not in str(refusal.value)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.parquet", "a.arrow"])
def test_a_git_lfs_pointer_is_refused(name):
    with pytest.raises(DataError, match="git lfs pull"):
        build(write(name, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"))


def test_files_that_give_no_record_are_named():
    write("data/a.jsonl", LINES)
    for name, content in {"b.jsonl": "\n", "c.json": "[]", "d.csv": "text\n", "e.txt": ""}.items():
        write(f"data/{name}", content)
    notes = said(build("data"), "note")
    assert "no record (3 files): data/b.jsonl, data/c.json, data/d.csv" in notes
    assert "data/e.txt" in notes


def test_files_that_are_left_out_are_named_and_a_flag_takes_them_in():
    for name in ("guide.md", "README.md", "sub/CHANGELOG.md", ".notes/draft.md"):
        write(f"docs/{name}", name)
    store = build("docs/**/*.md")
    assert texts(store) == ["guide.md"]
    assert "(2 files): docs/README.md, docs/sub/CHANGELOG.md" in said(store, "note")
    assert texts(build("docs/**/*.md", include="*")) == [
        "README.md",
        "guide.md",
        "sub/CHANGELOG.md",
    ]
    assert "hidden (1 file): docs/.notes" in said(build("docs"), "note")
    assert len(build("docs", include="*,.*")) == 4
    for number in range(12):
        write(f"docs/{number}.png", b"")
    assert "images (12 files)" in said(build("docs", include="*"), "note")


def test_the_splits_of_a_data_set_that_are_left_out_are_named():
    rows = datasets.Dataset.from_list(ROWS)
    assert "left out: test" in said(build(datasets.DatasetDict(train=rows, test=rows)), "note")


def test_source_code_is_read_but_not_mixed_with_records():
    files = {"a.py": "x = 1\n", "pyproject.toml": "[tool]\n", "test/b.rs": "fn b() {}\n"}
    for name, content in files.items():
        write(f"code/{name}", content)
    assert texts(build("code")) == list(files.values())
    write("code/rows.jsonl", LINES)
    with pytest.raises(UsageError, match=r"--include '\*\.jsonl' or --include '\*\.py'"):
        build("code")
    assert texts(build("code", include="*.jsonl")) == ["one", "two"]
    assert texts(build("code", include="*.py")) == ["x = 1\n"]
    assert len(build("code", format="text")) == 4
    with pytest.raises(UsageError, match="--format"):
        build(write("rows.yaml", "- text: one\n"))


def archive(name, files):
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as out:
            for path, content in files.items():
                out.writestr(path, content)
    else:
        with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as out:
            for path, content in files.items():
                info = tarfile.TarInfo(path)
                info.size = len(content)
                out.addfile(info, io.BytesIO(content))
    return name


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tgz"])
def test_an_archive_is_read_like_a_folder(name):
    pq.write_table(pa.table({"text": ["five"]}), "e.parquet")
    files = {
        "set/README.md": b"About.",
        "set/a.jsonl.gz": gzip.compress(LINES.encode()),
        "set/b.csv": b"text\nthree\n",
        "set/c.txt": "four".encode("utf-16"),
        "set/d.jsonl": b"",
        "set/d.png": b"",
        "set/e.parquet": Path("e.parquet").read_bytes(),
    }
    with pytest.raises(UsageError, match=r"d\.png is an image.*--include '\*'"):
        build(archive(name, files))
    del files["set/d.png"]
    store = build(archive(name, files))
    assert texts(store) == ["one", "two", "three", "four", "five"]
    assert f"{name}/set/README.md" in said(store, "note")
    assert f"no record (1 file): {name}/set/d.jsonl" in said(store, "note")
    archive(name, files | {"set/f.jsonl": LINES.encode() + b"{", "z.dat": b"?"})
    with pytest.raises(UsageError, match=r"z\.dat.*--include"):
        build(name)
    with pytest.raises(DataError, match=r"set/f\.jsonl, line 3: not valid JSON"):
        build(name, include="*.jsonl")
    assert texts(build(name, include="*.csv")) == ["three"]


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz"])
def test_a_cut_archive_is_an_error(name):
    whole = Path(archive(name, {f"{n}.jsonl": LINES.encode() for n in range(3)})).read_bytes()
    cuts = range(0, 3072, 256) if name == "a.tar" else range(0, len(whole), 7)
    for content in [whole[:cut] for cut in cuts] + [whole * 2] * (name != "a.zip"):
        with pytest.raises(DataError, match=name):
            read(write(name, content))


def save(name, table):
    if name.endswith(".parquet"):
        pq.write_table(table, name)
    else:
        with pa.ipc.new_file(name, table.schema) as writer:
            writer.write_table(table)
    return name


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_arrow_columns_are_read_as_far_as_they_are_used(name):
    with pytest.raises(DataError, match="2 columns are named 'text'"):
        build(save(name, pa.table([["a"], ["b"]], names=["text", "text"])))
    assert texts(build(save(name, pa.table({"text": ["Café".encode()]})))) == ["Café"]
    turns = [{key: value.encode() for key, value in turn.items()} for turn in TURNS]
    assert "Yes." in texts(build(save(name, pa.table({"messages": [turns]}))))[0]
    broken = pa.array([b"fine", b"\xff"]).view(pa.string())
    assert texts(build(save(name, pa.table({"text": ["a", "b"], "url": broken})))) == ["a", "b"]
    with pytest.raises(DataError, match="line 2: the cell in 'url' cannot be read"):
        build(name, text_column="url")
    assert texts(build(name, text_column="url", on_error="skip")) == ["fine"]


@pytest.fixture
def server(tmp_path):
    write("a.jsonl", LINES)
    with short_waits(), WebServer(tmp_path).running() as running:
        yield running


@pytest.mark.parametrize("fault", [503, 429, "drop"])
def test_a_web_server_may_fail_now_and_then(server, fault):
    faults = itertools.cycle([fault, fault, None])
    server.spoil = lambda method, path: next(faults)
    assert texts(build(f"{server.url}/a.jsonl")) == ["one", "two"]


def test_a_refusal_by_a_web_server_is_reported_at_once(server):
    server.spoil = lambda method, path: 403
    with pytest.raises(DataError, match=r"a\.jsonl: the server answered HTTP 403 Forbidden"):
        build(f"{server.url}/a.jsonl")
    assert len(server.requests) <= 2


def test_a_web_server_cannot_list_files(server):
    for path in ("data/", "*.jsonl"):
        with pytest.raises(UsageError, match=r"cannot list its files. Give each file's URL"):
            build(f"{server.url}/{path}")
    with pytest.raises(UsageError, match="no such file"):
        build(f"{server.url}/b.jsonl")


def test_a_flag_wins_over_the_guess_of_a_wrapper():
    write("a.json", {"body": "whole", "items": ROWS})
    assert texts(build("a.json")) == ["one", "two"]
    assert texts(build("a.json", text_column="body")) == ["whole"]
    assert read("a.json", json_field=".") == [{"body": "whole", "items": ROWS}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("key", ["text", "system"])
def test_a_wrapper_with_content_of_its_own_is_refused(name, key):
    write(name, {key: "Be brief.", "data": ROWS})
    with pytest.raises(DataError, match=f"has {key}, data. Pass --json-field data"):
        build(name, text_column="text")
    assert texts(build(name, json_field="data")) == ["one", "two"]


def test_a_line_of_prompts_and_completions_is_a_conversation():
    line = json.dumps([{"prompt": "Ready?", "completion": "Yes."}] * 2) + "\n"
    assert read(write("a.jsonl", line * 2)) == [{"messages": TURNS * 2}] * 2


@pytest.mark.parametrize("header", ["id,text", "question,text"])
def test_stray_quotes_do_not_join_the_rows_of_a_csv(header):
    rows = ['1,"a, b"', '2,"c, d"', '3,"e, f"', '4,"Too long.', "5,Loud, too.", '6,The end."']
    write("a.csv", "\n".join([header, *rows]))
    with pytest.raises(DataError, match=r"line 5: .* closes on line 7.*--quoting csv"):
        read("a.csv")
    assert len(read("a.csv", quoting="csv")) == 4
    cells = ["Roses are red\nviolets, blue", "x = 1\nf(a,b)"]
    write("b.csv", f'id,text\n1,"{cells[0]}"\n2,"{cells[1]}"\n')
    assert texts(build("b.csv")) == cells


def test_a_tsv_with_both_kinds_of_quotes_loses_none():
    cells = ['"No," he said', '"Yes."']
    assert texts(build(write("a.tsv", "id\ttext\n1\t{}\n2\t{}\n".format(*cells)))) == cells
    write("b.tsv", "id\ttext\n1\t{1}\n2\t{0}\n".format(*cells))
    with pytest.raises(DataError, match=r"line 3: .* on line 2\. Pass --quoting none"):
        build("b.tsv")
    assert texts(build("b.tsv", quoting="none")) == cells[::-1]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
@pytest.mark.parametrize("text", ["Plain words.", "1. Привет мир", "10 日本語のテキスト"])
def test_wide_text_with_no_byte_order_mark_needs_its_encoding(encoding, name, text):
    content = {"a.csv": f"text\n{text}", "a.jsonl": json.dumps({"text": text})}.get(name, text)
    with pytest.raises(DataError, match="--encoding"):
        build(write(name, content.encode(encoding)))
    assert read(name, encoding=encoding) == [{"text": text}]


def test_json_under_a_text_suffix_is_refused():
    with pytest.raises(DataError, match="--format json"):
        build(write("a.txt", LINES))
    assert texts(build("a.txt", format="json")) == ["one", "two"]
    assert texts(build("a.txt", format="text")) == [LINES]


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("train.jsonl", "test.jsonl"),
        ("train/0.jsonl", "validation/0.jsonl"),
        ("train-00000-of-00001.jsonl", "set_dev.jsonl"),
        ("wiki.train.md", "wiki.valid.md"),
        ("trainSet.jsonl", "testSet.jsonl"),
        ("traindata.jsonl", "devset.jsonl"),
        ("Training.jsonl", "Evaluation.jsonl"),
        ("data.jsonl", "TEST.json"),
        ("data.jsonl", "data_validation.jsonl"),
        ("train/cats.md", "valid/dogs.md"),
        ("train.jsonl", "held_out.jsonl"),
        ("train.jsonl", "Hold-Out.jsonl"),
        ("train.jsonl", "devtest.jsonl"),
    ],
)
def test_test_data_beside_training_data_is_refused(training, held_out):
    write(f"test/{training}", {"text": "one"})
    write(f"test/{held_out}", {"text": "held"})
    with pytest.raises(UsageError, match=f"test/{held_out} is named as test") as refusal:
        build("test")
    chosen, both = re.findall("--include '(.*?)'", str(refusal.value))
    assert (len(read("test", include=chosen)), len(read("test", include=both))) == (1, 2)


def test_titles_of_texts_are_not_taken_for_splits():
    for title in ("Training camp", "Test cricket", "test"):
        write(f"pages/{title}.txt", title)
    assert len(read("pages")) == 3


@pytest.mark.parametrize(
    ("name", "archive"),
    [("a.jsonl", "a.zip"), ("a.jsonl", "a.jsonl.zip"), ("c/d/a.jsonl", "c.zip")],
)
def test_an_archive_beside_what_was_unpacked_from_it_is_refused(name, archive):
    write(f"twice/{name}", LINES)
    with zipfile.ZipFile(f"twice/{archive}", "w") as packed:
        packed.writestr(name, LINES)
    with pytest.raises(UsageError, match="read twice") as refusal:
        build("twice")
    [both] = re.findall("--include '(.*?)'", str(refusal.value))
    assert read("twice", include=both) == ROWS * 2


def test_records_under_any_key_are_not_lost_to_a_wrapper():
    with pytest.raises(DataError, match="has text, pages"):
        build(write("a.json", {"text": "A set.", "pages": ROWS * 9}))
    with pytest.raises(DataError, match="has data, more"):
        build(write("b.json", {"data": ROWS, "more": ROWS}))
    assert texts(build(write("c.json", {"text": "one two", "words": ROWS}))) == ["one two"]


@pytest.mark.parametrize("key", ["Definition", "task_prefix", "preamble", "template"])
def test_a_task_beside_its_examples_is_not_lost(key):
    write("task.json", {key: "Translate.", "examples": ROWS})
    with pytest.raises(DataError, match=f"has {key}, examples"):
        build("task.json")


@pytest.mark.parametrize(("ending", "pack"), [("gz", gzip.compress), ("bak", bytes)])
def test_a_file_beside_its_copy_is_refused(ending, pack):
    write("twice/a.jsonl", LINES)
    write(f"twice/a.jsonl.{ending}", pack(LINES.encode()))
    with pytest.raises(UsageError, match="read twice") as refusal:
        build("twice")
    one, both = re.findall("--include '(.*?)'", str(refusal.value))
    assert (read("twice", include=one), read("twice", include=both)) == (ROWS, ROWS * 2)


@pytest.mark.parametrize("name", ["a (1)", "a(2)", "a copy", "a copy 2", "a - Copy", "Copy of a"])
def test_a_file_saved_twice_is_refused_unless_the_two_differ(name):
    write("twice/a.jsonl", LINES)
    write(f"twice/{name}.jsonl", LINES)
    with pytest.raises(UsageError, match="same bytes"):
        build("twice")
    write(f"twice/{name}.jsonl", LINES.replace("one", "six"))
    assert sorted(row["text"] for row in read("twice")) == ["one", "six", "two", "two"]


def test_a_table_as_pandas_writes_it_by_default_is_refused_with_the_cause():
    write("table.json", {"text": {"0": "one", "1": "two"}, "id": {"0": 7, "1": 8}})
    with pytest.raises(DataError, match="orient='records'"):
        build("table.json")


def test_a_script_among_texts_is_not_trained_on():
    write("data/book.txt", "A long story about a script.")
    write("data/download.py", "import os")
    with pytest.raises(UsageError, match=r"download\.py.*--include '\*\.txt'"):
        build("data")
    assert len(build("data", include="*.txt")) == 1


def test_links_inside_a_tar_are_read():
    write("set/blobs/1", "one")
    os.link(write("set/a.txt", "two"), "set/b.txt")
    os.symlink("blobs/1", "set/c.txt")
    os.symlink("c.txt", "set/d.txt")
    with tarfile.open("a.tgz", "w:gz") as out:
        out.add("set")
    assert sorted(texts(build("a.tgz", include="*.txt"))) == ["one", "one", "two", "two"]
    os.symlink("../../gone.txt", "set/e.txt")
    with tarfile.open("b.tar", "w") as out:
        out.add("set")
    with pytest.raises(DataError, match=r"set/e\.txt is a link to no file"):
        build("b.tar")


def test_a_web_server_that_would_compress_its_replies_is_asked_not_to():
    content = (LINES * 50).encode()

    class Compressing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            compresses = "gzip" in self.headers.get("Accept-Encoding", "")
            body = gzip.compress(content) if compresses else content
            first, last = re.findall(r"\d+", self.headers.get("Range", f"0-{len(body) - 1}"))
            self.send_response(416 if int(last) >= len(body) else 206)
            self.send_header("Content-Length", int(last) + 1 - int(first))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[int(first) : int(last) + 1])

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Compressing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            assert read(f"http://127.0.0.1:{server.server_port}/a.jsonl") == ROWS * 50
        finally:
            server.shutdown()
