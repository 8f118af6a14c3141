"""Inputs, output and training on a real S3 server."""

import itertools
import pickle
import socket
import threading
import traceback
from collections import Counter

import fsspec
import numpy as np
import pytest
from buckets import KEY, SECRET, s3_bucket
from faults import FAST, contents, corpus, forked
from made import column, command, document_schema, ids_of, in_memory, jsonl

import h5store
from h5store import StoreError
from h5store.loaders import HDF5Dataset, RestartableDataLoader
from h5store.preprocess import prepare
from h5store.shards.writer import new_store
from h5store.storage import background
from h5store.storage.locations import folder_at
from h5store.urls import redact
from h5store.views.view import View
from h5store.views.where import matching

pytestmark = pytest.mark.filterwarnings("ignore::h5store.preprocess.api.SummaryWarning")

NUMBERS, SHARDS, ROWS = "s3://bucket/numbers", 12, 72
IDS = [[number] * (3000 + number) for number in range(12)]
URLS = ["s3://bucket/plain", "s3://bucket/compressed"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_bucket(tmp_path_factory.mktemp("s3")) as proxy:
        with h5store.Writer(NUMBERS, {"value": ("int64", ())}, shard_rows=ROWS // SHARDS) as writer:
            writer.add_batch({"value": np.arange(ROWS)})
        for url, compress in zip(URLS, (False, True), strict=True):
            with new_store(folder_at(url), document_schema(), False, 4, compress) as writer:
                writer.write(in_memory(IDS, columns={"lang": ["en", "de", None] * 4}))
        yield proxy


@pytest.fixture
def s3(server):
    server.reset()
    return server


def objects(s3, url):
    start = len(url.removeprefix("s3://")) + 1
    return {path[start:]: s3.fs.cat_file(path) for path in s3.fs.find(url)}


def files(folder):
    return {name: data for name, data in contents(folder).items() if data is not None}


def shard_gets(s3):
    return Counter(path for method, path in s3.requests if method == "GET" and ".h5" in path)


def epoch(dataset, **options):
    loader = RestartableDataLoader(dataset, batch_size=8, shuffle=True, **options)
    return [value for batch in loader for value in batch["value"].tolist()]


def test_prepare_from_a_bucket_into_a_bucket_in_parts(s3, tmp_path):
    s3.fs.put_file(corpus(tmp_path / "corpus.jsonl"), "bucket/raw/corpus.jsonl")
    s3.fs.pipe_file("bucket/raw/more.jsonl", b'{"text": "good"}\nbroken\n')
    s3.fs.pipe_file("bucket/out/notes.txt", b"mine")
    inputs, out, settings = (
        "s3://bucket/raw/*.jsonl",
        "s3://bucket/out",
        FAST | {"on_error": "skip"},
    )
    local = prepare(inputs, tmp_path / "local", **settings)
    assert prepare(inputs, out, part="0/2", **settings) is None
    with pytest.raises(StoreError, match="s3://bucket/out is unfinished"):
        h5store.open(out)
    store = prepare(inputs, out, part="1/2", **settings)
    assert objects(s3, out) == files(tmp_path / "local") | {"notes.txt": b"mine"}
    assert store.origin(-1) == local.origin(-1) == [("s3://bucket/raw/more.jsonl", 1)]
    assert [record["line"] for record in store.rejected()] == [2]
    store.verify()

    s3.reset()
    prepare(inputs, out, **settings)
    assert {method for method, _ in s3.requests} <= {"GET", "HEAD"}
    prepare("s3://bucket/raw/more.jsonl", out, overwrite=True, **settings)
    assert sorted(name[:5] for name in objects(s3, out)) == ["manif", "notes", "rejec", "shard"]


def test_documents_are_prepared_into_a_bucket_and_from_one(s3, tmp_path):
    records = [{"text": f"text {number}", "id": number} for number in range(30)]
    settings = {"tokenizer": "bytes", "keep_columns": ["id"], "shuffle": 0}
    local = prepare(records, tmp_path / "local", **settings)
    for _ in range(2):
        prepare(records, "s3://bucket/all", **settings)
    assert objects(s3, "s3://bucket/all") == files(tmp_path / "local")
    some = prepare("s3://bucket/all", "s3://bucket/some", where="id < 9", compress=True)
    assert [one["id"] for one in some] == [one["id"] for one in local if one["id"] < 9]


def test_the_command_needs_only_the_environment(s3):
    s3.fs.pipe_file("bucket/texts.jsonl", b"".join(b'"text %d"\n' % n for n in range(30)))
    flags = ["--tokenizer", "bytes", "--seq-len", 8, "--splits", "a=0.5,b=0.5"]
    done = command("prepare", "s3://bucket/texts.jsonl", "--out", "s3://bucket/split", *flags)
    assert done.returncode == 0, done.stderr
    assert len(objects(s3, "s3://bucket/split")) == 4
    assert sum(len(h5store.open(f"s3://bucket/split/{name}")) for name in "ab") >= 30


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
def test_training_straight_from_the_bucket(s3, options):
    dataset = HDF5Dataset(NUMBERS)
    assert dataset[5]["value"] == 5  # the workers inherit this connection, and must not use it
    local = RestartableDataLoader(range(ROWS), batch_size=8, shuffle=True)
    dataset = pickle.loads(pickle.dumps(dataset))  # as under spawn
    assert epoch(dataset, **options) == [index for batch in local for index in batch.tolist()]


def test_a_batch_is_requested_at_once_and_neighbours_as_one(s3):
    dataset, together = HDF5Dataset(NUMBERS), threading.Barrier(4, timeout=60)
    s3.spoil = lambda *_: str(together.wait())  # no reply until four are wanted
    batch = next(iter(RestartableDataLoader(dataset, batch_size=4 * ROWS // SHARDS)))
    assert batch["value"].tolist() == list(range(24))
    assert list(shard_gets(s3).values()) == [1] * 4


def test_ranks_share_one_download_of_each_shard_through_a_small_cache(s3, tmp_path):
    size = h5store.open(NUMBERS).info()["bytes"] // SHARDS
    dataset = HDF5Dataset(NUMBERS, cache_dir=tmp_path, cache_size=6 * size)
    ranks = [
        RestartableDataLoader(dataset, 2, True, shuffle_window=3, rank=rank, world_size=2)
        for rank in range(2)
    ]
    seen = [v for step in zip(*ranks, strict=True) for b in step for v in b["value"].tolist()]
    assert sorted(seen) == list(range(ROWS))
    assert list(shard_gets(s3).values()) == [1] * SHARDS
    assert len(list(tmp_path.glob("shard-*"))) == 6


def test_workers_share_the_cache_and_a_second_epoch_needs_no_server(s3, tmp_path):
    dataset = HDF5Dataset(NUMBERS, cache_dir=tmp_path)
    assert sorted(epoch(dataset, num_workers=2)) == list(range(ROWS))
    assert list(shard_gets(s3).values()) == [1] * SHARDS
    s3.spoil = lambda *_: "drop"
    assert sorted(epoch(dataset, seed=1)) == list(range(ROWS))


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("fault", [500, 503, "drop", "cut", "short"])
def test_a_failing_reply_is_retried_and_in_the_end_named(s3, tmp_path, fault, cached):
    store, faults = h5store.open(NUMBERS, cache_dir=tmp_path if cached else None), iter([fault] * 3)
    s3.spoil = lambda method, _: next(faults, None) if method == "GET" else None
    assert store[0]["value"] == 0
    s3.reset()
    s3.spoil = lambda method, _: fault if method == "GET" else None
    with pytest.raises(StoreError, match=f"Cannot read {NUMBERS}/shard-000000-00001-"):
        store[6]
    assert 8 <= shard_gets(s3).total() <= 16  # aiohttp tries again once if the line drops
    assert len(list(tmp_path.glob("shard-*"))) == cached


@pytest.mark.parametrize("cached", [False, True])
def test_a_reply_with_a_flipped_bit_is_not_used(s3, tmp_path, cached):
    store = h5store.open(NUMBERS, cache_dir=tmp_path if cached else None)
    s3.spoil = lambda method, _: "flip" if method == "GET" else None
    with pytest.raises(StoreError, match=r"shard-000000-00000-.*(checksum|damaged)"):
        store[0]
    s3.reset()
    assert store[0]["value"] == 0


def test_failing_uploads_are_retried(s3, tmp_path):
    source, faults = jsonl(tmp_path / "a.jsonl", ["text"]), itertools.cycle([503, "drop", None])
    s3.spoil = lambda method, _: next(faults) if method == "PUT" else None
    prepare(source, "s3://bucket/flaky", **FAST).verify()
    s3.spoil = lambda method, path: 500 if method == "PUT" and path.endswith(".h5") else None
    with pytest.raises(StoreError, match="Cannot write s3://bucket/broken/shard-"):
        prepare(source, "s3://bucket/broken", **FAST)
    assert "manifest.json" not in objects(s3, "s3://bucket/broken")


def test_a_cut_or_missing_object_or_bucket_is_named(s3, tmp_path):
    s3.fs.copy("bucket/numbers", "bucket/damaged", recursive=True)
    _, cut, gone, *_ = sorted(s3.fs.find("bucket/damaged"))
    s3.fs.pipe_file(cut, b"short")
    s3.fs.rm(gone)
    for row, path in [(0, cut), (6, gone)]:
        s3.reset()
        with pytest.raises(StoreError, match=f"Cannot read s3://{path}"):
            h5store.open("s3://bucket/damaged")[row]
        assert shard_gets(s3).total() == 1
    with pytest.raises(StoreError, match="no store at s3://absent/store"):
        h5store.open("s3://absent/store")
    with pytest.raises(StoreError, match="no such bucket"):
        prepare(jsonl(tmp_path / "a.jsonl", ["text"]), "s3://absent/store", **FAST)


def test_a_busy_server_is_waited_for_while_a_store_is_opened(s3):
    faults = iter([503] * 7)
    s3.spoil = lambda method, _: next(faults, None) if method == "GET" else None
    assert len(h5store.open(NUMBERS)) == ROWS
    s3.spoil = lambda *_: 503
    with pytest.raises(StoreError, match=f"{NUMBERS}/manifest.json: the server answered 503"):
        h5store.open(NUMBERS)


@pytest.mark.parametrize("code", ["IncompleteBody", "RequestTimeout", "BadDigest"])
def test_an_upload_that_was_spoilt_on_its_way_is_sent_again(s3, code):
    faults = itertools.cycle([(400, code), None])
    s3.spoil = lambda method, _: next(faults) if method == "PUT" else None
    with h5store.Writer(f"s3://bucket/{code}", {"value": ("int64", ())}) as writer:
        writer.add({"value": 7})
    assert h5store.open(f"s3://bucket/{code}")[0]["value"] == 7


def test_64_rows_are_requested_at_once(s3):
    store, together = h5store.open(NUMBERS), threading.Barrier(64, timeout=20)
    s3.spoil = lambda *_: str(together.wait())
    rows = list(range(63, -1, -1))
    assert column(store, "value", rows).values.tolist() == rows


def test_an_endpoint_that_never_answers_is_given_up_after_a_few_requests(s3, monkeypatch):
    pauses = []
    monkeypatch.setattr(background, "sleep", pauses.append)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(StoreError, match=f"manifest.json: Could not connect.*{url}"):
            h5store.open(NUMBERS, storage_options={"endpoint_url": url})
    assert len(pauses) == 3


def all_it_says(error):
    said = traceback.format_exception(error)
    while error := error.__cause__ or error.__context__:
        said.append(repr(error))
    return "".join(said)


@pytest.mark.parametrize("where", ["environment", "options", "url"])
def test_no_credential_reaches_a_message_or_its_causes(s3, tmp_path, monkeypatch, where):
    options, bucket = {}, "s3://bucket"
    if where != "environment":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another-key")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
        options = {"client_kwargs": {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}}
    if where == "url":
        options, bucket = {}, f"s3://{KEY}:{SECRET}@bucket"
    store = h5store.open(NUMBERS, storage_options=options)
    s3.spoil = lambda *_: 403
    source, settings = jsonl(tmp_path / "a.jsonl", ["text"]), FAST | {"storage_options": options}
    for attempt in [
        lambda: h5store.open(f"{bucket}/numbers", storage_options=options),
        lambda: h5store.open([f"{bucket}/numbers", 5]),
        lambda: prepare(f"{bucket}/a.jsonl", tmp_path / "out", **settings),
        lambda: prepare(source, f"{bucket}/out", **settings),
        *[lambda: store[0]] * (where != "url"),
    ]:
        with pytest.raises(h5store.Error) as caught:
            attempt()
        assert not any(part in all_it_says(caught.value) for part in (KEY, SECRET[5:]))


def test_no_credential_reaches_a_store(s3):
    s3.fs.pipe_file("bucket/signed.jsonl", b'"text"\nbroken\n', ACL="public-read")
    signed = f"{s3.url}/bucket/signed.jsonl?signature={SECRET[8:]}"
    options = {"key": KEY, "secret": SECRET}
    settings = FAST | {"on_error": "skip"}
    stores = [
        prepare(signed, "s3://bucket/clean/a", **settings),
        prepare(
            "s3://bucket/signed.jsonl", "s3://bucket/clean/b", storage_options=options, **settings
        ),
    ]
    written = b"".join(objects(s3, "s3://bucket/clean").values()).decode("latin-1")
    written += repr([(store, store.info()) for store in stores])
    assert "signed.jsonl" in written and KEY not in written and SECRET[8:] not in written


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a"),
        ("https://user:p@ss@host/a?sig=1&b=2", "https://host/a"),
        ("http://host:8080/a@main/b", "http://host:8080/a@main/b"),
        ("s3://bucket/part-?.jsonl", "s3://bucket/part-?.jsonl"),
    ],
)
def test_urls_are_shown_without_their_secrets(url, shown):
    assert redact(url) == shown


def test_any_fsspec_file_system_holds_a_store():
    def run():
        for start in (0, 5):
            with h5store.Writer("memory://s", {"value": ("int8", ())}, overwrite=True) as writer:
                writer.add({"value": start})
        return h5store.open("memory://s")[0]["value"], len(writer.store.folder.sizes())

    assert forked(run) == (5, 2)


def test_a_remote_input_that_has_grown_is_noticed_within_one_process(s3, tmp_path):
    s3.fs.pipe_file("bucket/growing/a.jsonl", b'"one"\n')
    prepare("s3://bucket/growing", tmp_path, **FAST)
    s3.fs.pipe_file("bucket/growing/a.jsonl", b'"one"\n"two"\n')
    for name in ("s3://bucket/growing", "s3://bucket/growing/a.jsonl"):
        with pytest.raises(h5store.UsageError, match=r"a\.jsonl has changed"):
            prepare(name, tmp_path, **FAST)


@pytest.mark.parametrize("fault", ["cut", "short"])
def test_a_short_reply_for_an_input_is_retried_or_named(s3, tmp_path, fault):
    s3.fs.pipe_file("bucket/short.jsonl", b'"one"\n"two"\n')
    faults = iter([None, fault])
    s3.spoil = lambda method, _: next(faults, None) if method == "GET" else None
    try:
        store = prepare("s3://bucket/short.jsonl", tmp_path, **FAST)
    except h5store.DataError as error:
        assert "s3://bucket/short.jsonl cannot be read" in str(error)
    else:
        assert store.decode(store[0]["input_ids"][: store[0]["length"]]) == "one<eos>two<eos>"
    assert next(faults, "used") == "used"


@pytest.mark.parametrize("root", ["s3://bucket/globs", "memory://globs"])
def test_brackets_in_a_path_are_no_glob(s3, root):
    filesystem, path = fsspec.url_to_fs(root, use_listings_cache=False)
    filesystem.pipe_file(f"{path}/run1/.h5store-work/receipt", b"of another job")
    store = prepare([{"text": "text"}], f"{root}/run[1]", tokenizer="bytes")
    left = [name for name in filesystem.find(path) if ".h5store-work" in name]
    assert left == [f"{path}/run1/.h5store-work/receipt"]
    assert prepare(f"{root}/run[1]", f"{root}/copy").fingerprint == store.fingerprint


@pytest.mark.parametrize("url", URLS)
def test_a_batch_costs_a_request_a_document_and_they_are_made_together(s3, url):
    store = h5store.open(url)
    assert {path.rpartition("/")[2] for _, path in s3.requests} == {"manifest.json"}
    ids_of(store, [0, 4, 8])
    s3.reset()
    together = threading.Barrier(3)

    def wait(method, path):
        together.wait(20)

    s3.spoil = wait
    assert ids_of(store, [9, 2, 6]) == [IDS[n] for n in (9, 2, 6)]
    assert len(s3.requests) == 3 and not together.broken
    s3.reset()
    store.verify()


@pytest.mark.parametrize("url", URLS)
def test_only_tokens_bring_a_shard_into_the_cache(s3, url, tmp_path):
    store = h5store.open(url, cache_dir=tmp_path)
    assert View(store).all_lengths().tolist() == [len(ids) for ids in IDS]
    assert matching(View(store), "lang == 'de'").tolist() == [1, 4, 7, 10]
    assert not list(tmp_path.glob("*.h5"))
    assert (store[4]["input_ids"].tolist(), store[4]["lang"]) == (IDS[4], "de")
    assert [path.name for path in tmp_path.glob("*.h5")] == [store.manifest.shards[1].name]
    s3.reset()
    assert ids_of(store, [5, 7]) == [IDS[5], IDS[7]] and not s3.requests


@pytest.mark.parametrize("url", URLS)
def test_a_reply_that_was_spoilt_on_its_way_is_an_error_and_is_not_kept(s3, url):
    store, first = h5store.open(url), np.array([0])
    steps = [
        ("directory", lambda: store.lengths(first)),
        ("column 'lang'", lambda: column(store, "lang", first)),
        ("(offset table|block 0)", lambda: ids_of(store, first)),
    ]
    for place, read in steps:
        s3.spoil = lambda method, path: "flip"
        with pytest.raises(StoreError, match=f"{url}/shard-000000-00000.*{place}"):
            read()
        s3.reset()
        read()
    assert store[0]["input_ids"].tolist() == IDS[0]


@pytest.mark.parametrize("cached", [False, True])
def test_documents_in_a_bucket_are_scanned_once(s3, tmp_path, monkeypatch, cached):
    monkeypatch.setenv("H5STORE_CACHE", str(tmp_path))
    monkeypatch.setattr("h5store.storage.answers.WORTH_KEEPING", 0)
    plain, compressed = (HDF5Dataset(url, cache_dir=tmp_path if cached else None) for url in URLS)
    assert len(plain.difference(compressed[:5])) == len(IDS) - 5
    s3.reset()
    assert len((plain + compressed[:1]).unique()) == len(IDS)
    assert s3.requests == []


def test_a_run_reaches_what_it_compares_with_its_storage_options(s3, tmp_path, monkeypatch):
    texts = ["This is an old one.", "Is this a question?", "Only this is left."]
    prepare([{"text": text} for text in texts], tmp_path, tokenizer="bytes", workers=1)
    prepare([{"text": texts[0]}], "s3://bucket/before", tokenizer="bytes", workers=1)
    s3.fs.pipe("bucket/questions.txt", texts[1].encode())
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr("h5store.storage.remote._filesystems", {})
    source = {"path": tmp_path, "difference": "s3://bucket/before"}
    source["decontaminate"] = "s3://bucket/questions.txt"
    run = {"sources": {"new": source}, "stages": [{"epochs": 1, "global_batch_size": 4}]}
    loader = RestartableDataLoader.from_config(run, storage_options={"key": KEY, "secret": SECRET})
    assert loader.peek()["input_ids"].tolist() == [[*texts[2].encode(), 256]]


def test_a_question_mark_in_a_bucket_is_part_of_the_name(s3):
    assert len(prepare([{"text": "a"}], "s3://bucket/why?/web", tokenizer="bytes", workers=1)) == 1
    assert not s3.fs.find("bucket/why")
