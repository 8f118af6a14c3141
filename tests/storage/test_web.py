"""Stores on a real web server, and addresses that cannot hold a store."""

import gzip
import json
from pathlib import Path

import pytest
from buckets import WebServer, short_waits
from faults import FAST
from made import jsonl, numbers

import h5store
from h5store import StoreError, UsageError
from h5store.preprocess import prepare
from h5store.storage import background, remote, retries

pytest.importorskip("aiohttp")


@pytest.fixture
def web(tmp_path):
    numbers(tmp_path / "numbers", 12, shard_rows=4)
    with short_waits(), WebServer(tmp_path).running() as server:
        server.store = f"{server.url}/numbers"
        yield server


@pytest.mark.parametrize("status", [400, 401, 403, 405, 501])
def test_a_refusal_is_named_at_once(web, status):
    store = h5store.open(web.store)
    web.reset()
    web.spoil = lambda *_: status
    with pytest.raises(StoreError, match=f"/shard-.*: the server answered {status}"):
        store[0]
    with pytest.raises(StoreError, match=f"/manifest.json: the server answered {status}"):
        h5store.open(web.store)
    assert len(web.requests) == 2


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("fault", [408, 429, 502, 503, "drop", "cut", 0])  # 0 is no valid status
def test_a_passing_failure_is_retried_and_never_taken_for_a_missing_file(
    web, tmp_path, fault, cached
):
    store = h5store.open(web.store, cache_dir=tmp_path / "cache" if cached else None)
    faults = iter([fault] * 6)
    web.spoil = lambda *_: next(faults, None)
    assert store[5]["value"] == 5


def test_a_server_that_asks_for_a_pause_gets_it(web, monkeypatch):
    pauses, faults = [], iter([(429, "", ("Retry-After", 7)), (503, "", ("Retry-After", 9999))])
    monkeypatch.setattr(retries, "PAUSES", (0, 0, 30))
    monkeypatch.setattr(background, "sleep", pauses.append)
    web.spoil = lambda *_: next(faults, None)
    h5store.open(web.store)
    assert pauses == [7, 30]


def test_a_server_that_ignores_ranges_is_named_at_once_and_works_with_a_cache(
    web, tmp_path, monkeypatch
):
    monkeypatch.setattr(remote, "_BLOCK", 100)
    store = h5store.open(web.store)
    web.reset()
    web.spoil = lambda *_: "whole"
    with pytest.raises(StoreError, match=r"ignores Range requests.*Pass cache_dir"):
        store[0]
    assert len(web.requests) == 1
    cached = h5store.open(web.store, cache_dir=tmp_path / "cache")
    assert [row["value"] for row in cached] == list(range(12))


def test_a_missing_store_or_shard_is_named(web, tmp_path):
    with pytest.raises(StoreError, match=f"no store at {web.url}/absent"):
        h5store.open(f"{web.url}/absent")
    min((tmp_path / "numbers").glob("shard-*")).unlink()
    for cache_dir in (None, tmp_path / "cache"):
        with pytest.raises(StoreError, match=r"shard-.*there is no such file"):
            h5store.open(web.store, cache_dir=cache_dir)[0]


def test_a_web_server_is_not_written_to(web, tmp_path):
    with pytest.raises(UsageError, match="can only be read"):
        prepare(jsonl(tmp_path / "a.jsonl", ["text"]), f"{web.url}/out", **FAST)
    assert {method for method, _ in web.requests} <= {"GET", "HEAD"}


@pytest.mark.parametrize(
    ("out", "advice"),
    [
        ("simplecache::memory://x", "as in memory://x"),
        ("filecache::simplecache::memory://x", "as in memory://x"),
        ("zip://x::memory://a.zip", "chain of file systems"),
        ("simplecache::x", "as in x"),
        (Path("memory://x/y"), "Pass the string 'memory://x/y'"),
    ],
)
def test_an_address_never_turns_into_a_local_folder(tmp_path, monkeypatch, out, advice):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=advice):
        prepare([{"text": "text"}], out, **FAST)
    with pytest.raises(UsageError, match=advice):
        h5store.open(out)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("out", ["run:/a", "data:1", "a::b", "./s3:/a"])
def test_a_local_folder_may_have_colons_in_its_name(tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    numbers(out, 3)
    assert len(h5store.open(tmp_path / out)) == 3


def test_a_server_that_would_gzip_its_replies_is_asked_not_to(web):
    class Gzipping(web.RequestHandlerClass):
        def upstream(self, body):
            if "gzip" not in self.headers.get("Accept-Encoding", ""):
                return super().upstream(body)
            if "Range" in self.headers:  # it lies past the end of the gzipped file
                return 416, {}, b""
            status, _, data = super().upstream(body)
            return status, {"content-encoding": "gzip"}, gzip.compress(data)

    web.RequestHandlerClass = Gzipping
    assert [row["value"] for row in h5store.open(web.store)] == list(range(12))


@pytest.mark.parametrize("cached", [False, True])
def test_a_store_opens_on_the_hub(web, tmp_path, cached):
    files = [
        {"type": "file", "path": f"numbers/{path.name}", "size": path.stat().st_size, "oid": "0"}
        for path in (tmp_path / "numbers").iterdir()
    ]

    class Hub(web.RequestHandlerClass):
        def upstream(self, body):
            if "/resolve/main/" in self.path:
                self.path = self.path.partition("/resolve/main")[2]
                return super().upstream(body)
            reply = files if "/tree/" in self.path or "/paths-info/" in self.path else {"id": "a/b"}
            return 200, {}, json.dumps(reply).encode()

    web.RequestHandlerClass = Hub
    store = h5store.open(
        "hf://datasets/a/b/numbers",
        cache_dir=tmp_path / "cache" if cached else None,
        storage_options={"endpoint": web.url, "token": False},
    )
    assert [row["value"] for row in store] == list(range(12))
    store.verify()
