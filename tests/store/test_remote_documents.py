"""Documents on a real S3 server, read by range or through the cache."""

import threading

import numpy as np
import pytest
from buckets import s3_bucket
from made import document_schema, in_memory

import h5store
from h5store import StoreError
from h5store.io.locations import folder_at
from h5store.shards.writer import new_document_store
from h5store.views.view import View
from h5store.views.where import lengths, matching

IDS = [[number] * (3000 + number) for number in range(12)]
URLS = ["s3://bucket/plain", "s3://bucket/compressed"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    documents = in_memory(IDS, columns={"lang": ["en", "de", None] * 4})
    with s3_bucket(tmp_path_factory.mktemp("s3")) as proxy:
        for url, compress in zip(URLS, (False, True), strict=True):
            with new_document_store(
                folder_at(url), document_schema(), False, 4, compress
            ) as writer:
                writer.write(documents)
        yield proxy


@pytest.fixture
def s3(server):
    server.reset()
    return server


@pytest.mark.parametrize("url", URLS)
def test_a_batch_costs_a_request_a_document_and_they_are_made_together(s3, url):
    store = h5store.open(url)
    assert {path.rpartition("/")[2] for _, path in s3.requests} == {"manifest.json"}
    store.read([0, 4, 8])
    s3.reset()
    together = threading.Barrier(3)

    def wait(method, path):
        together.wait(20)

    s3.spoil = wait
    records = store.read([9, 2, 6])
    assert [row["input_ids"][: row["length"]].tolist() for row in records] == [
        IDS[n] for n in (9, 2, 6)
    ]
    assert len(s3.requests) == 3 and not together.broken
    s3.reset()
    store.verify()


@pytest.mark.parametrize("url", URLS)
def test_only_tokens_bring_a_shard_into_the_cache(s3, url, tmp_path):
    store = h5store.open(url, cache_dir=tmp_path)
    assert lengths(View(store)).tolist() == [len(ids) for ids in IDS]
    assert matching(View(store), "lang == 'de'").tolist() == [1, 4, 7, 10]
    assert not list(tmp_path.glob("*.h5"))
    assert (store[4]["input_ids"].tolist(), store[4]["lang"]) == (IDS[4], "de")
    assert [path.name for path in tmp_path.glob("*.h5")] == [store.manifest.shards[1].name]
    s3.reset()
    assert store.read([5, 7])["length"].tolist() == [3005, 3007] and not s3.requests


@pytest.mark.parametrize("url", URLS)
def test_a_reply_that_was_spoilt_on_its_way_is_an_error_and_is_not_kept(s3, url):
    store, first = h5store.open(url), np.array([0])
    steps = [
        ("directory", lambda: store.lengths(first)),
        ("column 'lang'", lambda: store.column("lang", first)),
        ("(offset table|block 0)", lambda: store.read([0])),
    ]
    for place, read in steps:
        s3.spoil = lambda method, path: "flip"
        with pytest.raises(StoreError, match=f"{url}/shard-000000-00000.*{place}"):
            read()
        s3.reset()
        read()
    assert store[0]["input_ids"].tolist() == IDS[0]
