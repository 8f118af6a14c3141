"""A store that reuses another is the store that a run from nothing writes."""

import gzip
import json
import logging
import random
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faults import contents, flip
from hypothesis import given, settings
from hypothesis import strategies as st
from made import command, ids_of, jsonl, summary
from PIL import Image

import h5store
from h5store.numpy import Dataset
from h5store.preprocess import prepare
from h5store.preprocess.documents import from_records

pytestmark = pytest.mark.filterwarnings("ignore::h5store.preprocess.api.SummaryWarning")
PLAIN = {"tokenizer": "bytes", "workers": 1}


@pytest.fixture
def tokenized(monkeypatch):
    """List the texts that are tokenized, and cut tasks of some hundred bytes."""
    texts, real = [], from_records.to_documents

    def noted(examples, *arguments):
        texts.extend(example.content for example in examples)
        return real(examples, *arguments)

    monkeypatch.setattr(from_records, "to_documents", noted)
    monkeypatch.setattr("h5store.preprocess.inputs.planner.MB", 400)
    return texts


def write(path, count, edition=0):
    """Some records are empty or bad, and some have a column that is not used."""
    rng, records = random.Random(f"{path.name}{edition}"), []
    for number in range(count):
        text = f"{path.name} {number} {rng.random():.9f}"
        text = rng.choices([text, "", None], [8, 1, 1])[0] if number else text
        records.append({"text": text, "score": rng.random()})
    if path.suffix == ".parquet":
        return pq.write_table(pa.Table.from_pylist(records), path, row_group_size=4)
    lines = [
        json.dumps(r | {"id": 1} if rng.random() < 0.1 * bool(n) else r)
        for n, r in enumerate(records)
    ]
    data = "".join(line + rng.choice(["\n", "\n", "\r\n\n"]) for line in lines).rstrip().encode()
    return path.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)


NAMES = st.sampled_from(["b.jsonl", "c.jsonl", "d.parquet", "e.jsonl.gz", "f.jsonl"])
FILES = st.dictionaries(NAMES, st.sampled_from([1, 5, 60]), min_size=1)
OPTIONS = [{}, {"keep_columns": "score", "compress": True}, {"splits": {"a": 0.5, "b": 0.5}}]


@settings(max_examples=25)
@given(FILES, FILES, st.sets(NAMES, max_size=2), st.sampled_from(OPTIONS), st.booleans())
def test_only_changed_files_are_tokenized_and_every_byte_is_the_same(
    tmp_path_factory, tokenized, before, edited, gone, options, overwrite
):
    root, options = tmp_path_factory.mktemp("reuse"), PLAIN | options | {"on_error": "skip"}
    (root / "raw").mkdir()
    for name, count in ({"a.jsonl": 30} | before).items():
        write(root / "raw" / name, count)
    prepare(root / "raw", root / "old", **options)
    for name, count in edited.items():
        write(root / "raw" / name, count, edition=1)
    for name in gone:
        (root / "raw" / name).unlink(missing_ok=True)
    if not overwrite:
        shutil.move(root / "raw", root / "moved")
    raw, out = (root / "raw", root / "old") if overwrite else (root / "moved", root / "new")
    tokenized.clear()
    prepare(raw, out, overwrite=overwrite, reuse=None if overwrite else root / "old", **options)
    assert {text.split()[0] for text in tokenized if text} == edited.keys() - gone
    prepare(raw, root / "fresh", **options)
    assert contents(out) == contents(root / "fresh")


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    for name in "abc":
        jsonl(tmp_path / "raw" / f"{name}.jsonl", [f"{name} says {n} " * 3 for n in range(40)])
    prepare(tmp_path / "raw", tmp_path / "v1", **PLAIN)
    jsonl(tmp_path / "raw" / "b.jsonl", ["b has changed"])
    return tmp_path / "raw"


def is_as_if_fresh(raw, out, **options):
    prepare(raw, raw.parent / "fresh", **PLAIN | options)
    return contents(out) == contents(raw.parent / "fresh")


def test_the_parts_of_a_cluster_job_reuse(tokenized, raw, tmp_path):
    tokenized.clear()
    prepare(raw, tmp_path / "v2", part="0/2", **PLAIN)  # its tasks cannot stand beside copied ones
    tokenized.clear()
    for part in ["1/2", "0/2"]:
        prepare(raw, tmp_path / "v2", reuse=tmp_path / "v1", part=part, **PLAIN)
    assert tokenized == ["b has changed"]
    assert is_as_if_fresh(raw, tmp_path / "v2")


def test_the_workers_of_a_cluster_reuse(tokenized, raw, tmp_path, caplog):
    loky = pytest.importorskip("loky")
    caplog.set_level(logging.INFO, "h5store")
    with loky.ProcessPoolExecutor(1) as executor:
        prepare(raw, tmp_path / "v2", reuse=tmp_path / "v1", executor=executor, **PLAIN)
    assert "Reused the documents of 2 of 3 files" in caplog.text
    assert is_as_if_fresh(raw, tmp_path / "v2")


def test_the_command_reuses(raw, tmp_path):
    flags = "--tokenizer", "bytes", "--reuse", tmp_path / "v1"
    assert "2 of 3 files" in command("prepare", raw, "--out", tmp_path / "v2", *flags).stderr


def test_a_store_of_other_settings_or_code_is_refused(raw, tmp_path, monkeypatch):
    def refused(message, old="v1", **options):
        with pytest.raises(h5store.UsageError, match=re.escape(message)):
            prepare(raw, tmp_path / "v2", reuse=tmp_path / old, **PLAIN | options)
        assert not (tmp_path / "v2").exists()

    refused("compress was False, and is now True", compress=True)
    refused("--seq-len", seq_len=8)
    refused("holds no store", "nothing")
    monkeypatch.setattr(from_records, "REVISION", 99)
    refused("another version of h5store")


def test_whole_numbers_stay_whole_when_the_file_with_fractions_goes(tmp_path):
    (tmp_path / "raw").mkdir()
    for name, score in [("a", 1), ("b", 2), ("c", 0.5)]:
        jsonl(tmp_path / "raw" / f"{name}.jsonl", [{"text": name, "score": score}])
    prepare(tmp_path / "raw", tmp_path / "v1", keep_columns="score", **PLAIN)
    (tmp_path / "raw" / "c.jsonl").unlink()
    prepare(tmp_path / "raw", tmp_path / "v1", keep_columns="score", overwrite=True, **PLAIN)
    assert is_as_if_fresh(tmp_path / "raw", tmp_path / "v1", keep_columns="score")


def test_nothing_is_copied_once_a_new_first_file_gives_a_column_a_role(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    asked = {"prompt": "Who is it for?", "completion": "Buyers."}
    jsonl(raw / "b.jsonl", [asked] * 64 + [asked | {"context": "customer support"}])
    prepare(raw, tmp_path / "v1", **PLAIN)
    jsonl(raw / "a.jsonl", [asked | {"context": "It sells hats and coats."}])
    prepare(raw, tmp_path / "v1", overwrite=True, **PLAIN)
    assert is_as_if_fresh(raw, tmp_path / "v1")


def test_a_record_function_is_compared_by_what_it_makes_of_each_file(tokenized, tmp_path):
    def made(name, record_fn, **options):
        tokenized.clear()
        return prepare(tmp_path / "raw", tmp_path / name, record_fn=record_fn, **PLAIN, **options)

    def shouted(record):
        return {"text": record["text"].upper()}

    def spared(record):
        return record if record["text"] == "b" else shouted(record)

    (tmp_path / "raw").mkdir()
    for name in "bc":
        jsonl(tmp_path / "raw" / f"{name}.jsonl", [{"text": name}])
    old = made("old", shouted).path
    jsonl(tmp_path / "raw" / "a.jsonl", [{"text": "a"}])
    for record_fn, again in (shouted, ["A"]), (spared, ["A", "b"]):
        reusing = made(record_fn.__name__, record_fn, reuse=old)
        assert tokenized == again
        assert reusing.fingerprint == made(f"{record_fn.__name__} anew", record_fn).fingerprint
    with pytest.raises(h5store.UsageError, match="record_fn has changed"):
        made("plain", None, reuse=old)


def test_bad_records_that_were_skipped_stop_a_strict_run(raw, tmp_path):
    jsonl(raw / "d.jsonl", ["fine", {"text": None}])
    prepare(raw, tmp_path / "v2", on_error="skip", **PLAIN)
    with pytest.raises(h5store.DataError, match=r"d\.jsonl, line 2"):
        prepare(raw, tmp_path / "v3", reuse=tmp_path / "v2", **PLAIN)


def test_a_damaged_store_is_named_or_mended(raw, tmp_path):
    shard = h5store.open(tmp_path / "v1").manifest.shards[0]
    flip(tmp_path / "v1" / shard.name, shard.offset + 9)
    with pytest.raises(h5store.StoreError, match="leave --reuse out"):
        prepare(raw, tmp_path / "v2", reuse=tmp_path / "v1", **PLAIN)
    prepare(raw, tmp_path / "v1", overwrite=True, **PLAIN)
    assert is_as_if_fresh(raw, tmp_path / "v1")


def test_a_file_whose_image_has_changed_is_not_reused(tmp_path, caplog):
    options = PLAIN | {"tokenizer": "openai-community/gpt2", "image_tokens": 2}
    (tmp_path / "raw").mkdir()
    for name in "ab":
        Image.new("RGB", (4, 4)).save(tmp_path / f"{name}.png")
        record = {"image": str(tmp_path / f"{name}.png"), "caption": name}
        jsonl(tmp_path / "raw" / f"{name}.jsonl", [record])
    prepare(tmp_path / "raw", tmp_path / "v1", **options)
    Image.new("RGB", (4, 4), "red").save(tmp_path / "b.png")
    caplog.set_level(logging.INFO, "h5store")
    prepare(tmp_path / "raw", tmp_path / "v1", overwrite=True, **options)
    assert "1 of 2 files" in caplog.text
    assert is_as_if_fresh(tmp_path / "raw", tmp_path / "v1", **options)


def test_a_store_is_written_without_copies_and_contamination(tokenized, tmp_path):
    texts = [f"{n % 50 * 7919}, {n % 50 * 104729}" for n in range(80)]
    records = [{"text": text, "score": n % 3} for n, text in enumerate(texts)]
    stores = [
        prepare(jsonl(tmp_path / f"{n}.jsonl", own), tmp_path / n, keep_columns="score", **PLAIN)
        for n, own in [("a", records[:30]), ("b", records[30:])]
    ]
    test = jsonl(tmp_path / "test.jsonl", [texts[22], texts[44]])
    options = {"where": "score > 0", "unique": True, "decontaminate": test}
    clean = prepare(stores, tmp_path / "clean", **options)
    view = Dataset(stores).where("score > 0").unique().decontaminate(test)
    assert ids_of(clean) == [view[n]["input_ids"].tolist() for n in range(len(view))]
    counts = summary(clean)
    assert counts["records"] == 80 == len(clean) + sum(counts["dropped"].values())
    listed = [(one["file"], one["line"]) for one in clean.rejected()]
    assert listed == [(str(tmp_path / "a.jsonl"), 23), (str(tmp_path / "b.jsonl"), 15)]
    jsonl(test, [texts[22]])
    with pytest.raises(h5store.UsageError, match="decontaminate"):
        prepare(stores, tmp_path / "clean", **options)
    with pytest.raises(h5store.UsageError, match="--unique chooses among the documents of a store"):
        prepare(test, tmp_path / "out", unique=True, **PLAIN)


class ForMembers(SimpleHTTPRequestHandler):
    def send_head(self):
        return super().send_head() if self.headers["X-Member"] else self.send_error(403)


def test_a_remote_benchmark_gets_the_storage_options_and_its_signature_is_not_kept(tmp_path):
    texts = ["A question that is long enough to be found.", "Other words."]
    store = prepare(jsonl(tmp_path / "all.jsonl", texts), tmp_path / "all", **PLAIN)
    jsonl(tmp_path / "test.jsonl", texts[:1])
    handler = partial(ForMembers, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/test.jsonl"
        options = {"storage_options": {"headers": {"X-Member": "yes"}}}
        clean = prepare(store, tmp_path / "clean", decontaminate=f"{url}?sig=hidden", **options)
        server.shutdown()
    assert len(clean) == 1 and clean.info()["settings"]["decontaminate"] == [url]
    assert not any(b"hidden" in path.read_bytes() for path in (tmp_path / "clean").iterdir())
