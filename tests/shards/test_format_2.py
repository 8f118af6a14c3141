"""Stores that format 2 wrote, which must keep working, and a reader written from docs/format.md."""

import json
import re
from pathlib import Path
from urllib.parse import quote

import h5py
import numpy as np
import pytest
import zstandard
from faults import manifest_of
from made import document_schema, documents_of
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

import h5store
from h5store.preprocess import prepare

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
FINGERPRINT = "320743d5b2da2a5c"
COLUMNS = {
    "score": [3, None, 4.5],
    "checked": [True, False, True],
    "place": [[1, 2], [0, -4], None],
    "meta.language": ["en", "de", None],
}

committed = pytest.mark.parametrize("folder", [DATA / "store-v2", DATA / "store-v2-compressed"])


@committed
def test_the_store_opens_whole(folder):
    store = h5store.open(folder)
    store.verify()
    lines = (DATA / "questions.jsonl").read_bytes().splitlines()
    assert (len(store), store.fingerprint) == (3, FINGERPRINT)
    for number, line in enumerate([1, 2, 4]):
        sample, record = store[number], json.loads(lines[line - 1])
        prompt, completion = record["prompt"].encode(), record["completion"].encode()
        assert sample["input_ids"].tolist() == [*prompt, *completion, 256]
        assert sample["loss_mask"].tolist() == [0] * len(prompt) + [1] * (len(completion) + 1)
        assert store.origin(number) == [("questions.jsonl", line)]
        for name, values in COLUMNS.items():
            assert np.asarray(sample[name]).tolist() == values[number]
    assert [record["line"] for record in store.rejected()] == [3]


@pytest.mark.filterwarnings("ignore::h5store.preprocess.api.SummaryWarning")
def test_preparing_its_input_today_gives_the_same_store(tmp_path):
    options = {"tokenizer": "bytes", "on_error": "skip", "ignore_keys": "checked"}
    store = prepare(DATA / "questions.jsonl", tmp_path, **options)
    assert store.fingerprint == FINGERPRINT


def digest(*values):
    return xxh3_64_hexdigest(json.dumps(values, sort_keys=True, separators=(",", ":")).encode())


def tables_by_the_page(shard, data):
    span = shard["side"]["directory"]
    text = data[span["offset"] :][: span["size"]]
    assert xxh3_64_hexdigest(text) == span["hash"]
    directory = json.loads(text)
    tables = {name: np.full(shard["rows"], one) for name, one in directory["constants"].items()}
    for name, table in directory["tables"].items():
        shape, step = table["shape"], table["page_rows"]
        rows = np.frombuffer(data, table["dtype"], np.prod(shape), table["offset"]).reshape(shape)
        pages = [rows[start : start + step].tobytes() for start in range(0, len(rows), step)]
        assert "".join(map(xxh3_64_hexdigest, pages)) == table["checksums"]
        tables[name] = rows
    assert directory["page_tokens"] == tables["index"][::1024, 0].tolist()
    return tables


def tokens_by_the_page(manifest, shard, data, tables):
    width, data = manifest["block_tokens"], data[shard["offset"] :]
    size, count = 2 * width + width // 4 + 12, -(-shard["tokens"] // width)
    if manifest["compression"]:
        blocks = [zstandard.decompress(data[at:][:n]) for at, n in tables["frames"].tolist()]
    else:
        blocks = [data[number * size :][:size] for number in range(count)]
    ids, flags = [], []
    for number, block in enumerate(blocks):
        seed = int(shard["id"], 16) ^ number
        assert xxh3_64_intdigest(block[:-8], seed) == int.from_bytes(block[-8:], "little")
        length = int.from_bytes(block[-12:-8], "little")
        mask, starts = np.unpackbits(np.frombuffer(block[2 * width : -12], "u1")).reshape(2, -1)
        ids.append(np.frombuffer(block, "<u2", length))
        flags.append((mask + 2 * starts)[:length])
    return np.concatenate(ids), np.concatenate(flags)


def column_by_the_page(column, tables):
    name = quote(column["name"], safe="")
    values = tables[f"values.{name}"]
    if column["kind"] == "number":
        values = values.tolist()
    else:
        runs = [values[at:][:count] for at, count in tables[f"spans.{name}"].tolist()]
        values = [bytes(run).decode() if column["kind"] == "string" else list(run) for run in runs]
    return [v if valid else None for v, valid in zip(values, tables[f"valid.{name}"], strict=True)]


@pytest.fixture(scope="module", params=[False, True])
def pairs(request, tmp_path_factory):
    """A store of preference pairs in several shards and pages, and what was written to it."""
    folder, random = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0)
    ids, second = ([random.integers(256, size=n % m).tolist() for n in range(2400)] for m in (9, 4))
    masks = [random.integers(2, size=len(one)).tolist() for one in ids]
    columns = {"a/b": [f"{n}" if n % 5 else None for n in range(2400)], "n": [*range(-9, 2391)]}
    per_token = {"w": [[0.5] * (n % 9 + n % 4) for n in range(2400)]}
    content = {"second": second, "masks": masks, "columns": columns, "per_token": per_token}
    documents_of(folder, ids, document_schema("preference"), request.param, 7000, **content)
    return folder, content | {"ids": ids}


def test_a_reader_written_from_the_page_gets_everything_and_the_fingerprint(pairs):
    folder, given = pairs
    manifest, documents = manifest_of(folder), []
    columns = {column["name"]: [] for column in manifest["columns"]}
    assert manifest.pop("checksum") == digest(manifest) and len(manifest["shards"]) == 2
    for shard in manifest["shards"]:
        data = (folder / shard["name"]).read_bytes()
        tables = tables_by_the_page(shard, data)
        ids, flags = tokens_by_the_page(manifest, shard, data, tables)
        streams = {"ids": ids, "flags": flags, "lengths": tables["index"][:, 1:].astype("<i8")}
        hashes = {name: xxh3_64_hexdigest(values.tobytes()) for name, values in streams.items()}
        assert digest(hashes) == shard["id"]
        documents += [ids[at:][: a + b].tolist() for at, a, b in tables["index"].tolist()]
        for column in manifest["columns"]:
            columns[column["name"]] += column_by_the_page(column, tables)
    assert documents == [a + b for a, b in zip(given["ids"], given["second"], strict=True)]
    assert columns == given["columns"] | given["per_token"]
    fields = [[field["name"], field["dtype"], field["shape"]] for field in manifest["fields"]]
    shards = [[shard["id"], shard["rows"]] for shard in manifest["shards"]]
    assert digest(manifest["layout"], fields, shards) == h5store.open(folder).fingerprint


def test_the_pages_h5py_function_gives_ids_masks_and_labels(pairs):
    folder, given = pairs
    page = (ROOT / "docs" / "format.md").read_text()
    names = {"np": np, "zstandard": zstandard}
    exec(re.search(r"^def read_document.*?\n\n", page, re.MULTILINE | re.DOTALL)[0], names)
    with h5py.File(min(folder.glob("*.h5")), locking=False) as file:
        for number in [*range(0, 1200, 37), *range(90, 100), *range(370, 376)]:
            (ids, mask, labels), (second, _, _) = names["read_document"](file, number)
            assert (ids.tolist(), second.tolist()) == (
                given["ids"][number],
                given["second"][number],
            )
            assert mask.tolist() == given["masks"][number]
            assert labels.tolist() == [i if m else -100 for i, m in zip(ids, mask, strict=True)]
