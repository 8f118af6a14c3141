"""A document store gives back what was written, however it was cut into calls and shards."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from made import column, document_schema, documents_of, in_memory, read

import h5store
from h5store import DataError, UsageError
from h5store.core.samples import SECOND, TARGET
from h5store.format.manifest import InputFile
from h5store.shards import document_writer, table_reader
from h5store.shards.writer import new_store
from h5store.storage.folder import Folder

both = pytest.mark.parametrize("compress", [False, True])


def corpus(count, longest=40, seed=0):
    """Return lists of ids, some of them empty, and a mask for each."""
    random = np.random.default_rng(seed)
    ids = [random.integers(0, 256, size).tolist() for size in random.integers(0, longest, count)]
    return ids, [random.integers(0, 2, len(one)).tolist() for one in ids]


def plain(sample):
    return {
        k: v.tolist() if isinstance(v, np.ndarray | np.generic) else v for k, v in sample.items()
    }


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@both
def test_each_document_comes_back_unpadded_with_its_mask_and_origin(tmp_path, compress):
    ids, masks = corpus(40, longest=3000)
    ids[3], masks[3] = [], []
    store = documents_of(tmp_path, ids, masks=masks, compress=compress, shard_tokens=9000)
    assert len(store) == 40 and len(store.shards) > 3
    for number, (own, mask) in enumerate(zip(ids, masks, strict=True)):
        starts = [int(place == 0) for place in range(len(own))]
        wanted = {"input_ids": own, "loss_mask": mask, "doc_start": starts, "length": len(own)}
        assert plain(store[number]) == wanted
        assert store.origin(number) == [("made.jsonl", number + 1)]
    info = store.info()
    assert (info["format_version"], info["tokens"]) == (2, sum(map(len, ids)))
    assert info["inputs"][0]["path"] == "made.jsonl" and store.decode([104, 105]) == "hi"
    assert b"made.jsonl" not in (tmp_path / "manifest.json").read_bytes()
    store.verify()


@pytest.mark.usefixtures("loops")
def test_documents_are_found_over_many_pages_of_the_index(tmp_path):
    ids, _ = corpus(6000)
    store, lengths = documents_of(tmp_path, ids, shard_tokens=50_000), np.array([*map(len, ids)])
    firsts, owners = np.cumsum(lengths) - lengths, np.repeat(np.arange(6000), lengths)
    random = np.random.default_rng(1)
    for count in (1, 300, 300, 5000):
        tokens, chosen = random.integers(0, len(owners), count), random.integers(0, 6000, count)
        assert np.array_equal(store.samples_at(tokens), owners[tokens])
        assert np.array_equal(np.hstack(store.spans(chosen)).T, [firsts[chosen], lengths[chosen]])
        marks = read(store, chosen, tokens=False, marks=("line", "label")).marks
        assert np.array_equal(marks["line"], chosen + 1) and not marks["label"].any()
    with pytest.raises(IndexError, match="has only"):
        store.spans(np.array([6000]))


def test_a_cache_of_two_pages_serves_several_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(table_reader, "_CACHE_BYTES", 2 * 1024 * 16)
    lengths = np.arange(7000) % 5
    store = documents_of(tmp_path, [[1] * size for size in lengths], shard_tokens=5000)
    batches = np.random.default_rng(0).integers(0, 7000, (200, 6))
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(store.lengths, batches)), lengths[batches])


def test_origins_may_lie_in_any_order_past_four_billion_lines(tmp_path):
    inputs = [InputFile(path=path, size=1, lines=5 << 30, hash="") for path in ("a", "b")]
    with new_store(Folder(str(tmp_path)), document_schema(), False, inputs=inputs) as writer:
        writer.write(in_memory([[1]] * 3, marks={"line": [(5 << 30) + 2, 5 << 30, 0]}))
    twice = h5store.open([tmp_path, tmp_path])
    assert [twice.origin(number) for number in range(3, 6)] == [[("b", 2)], [("a", 5 << 30)], []]
    assert read(twice.children[0], marks=("line",)).marks["line"].tolist() == [
        (5 << 30) + 2,
        5 << 30,
        0,
    ]
    assert [input.path for input in twice.inputs] == ["a", "b", "a", "b"]


def test_pairs_keep_both_sequences(tmp_path):
    (first, masks), (second, _) = corpus(30), corpus(30, seed=1)
    schema = document_schema("preference", "uint32")
    first[0], masks[0] = [70_000], [1]
    store = documents_of(tmp_path, first, schema, second=second, masks=masks, shard_tokens=300)
    samples = [plain(sample) for sample in store]
    assert [sample["chosen_input_ids"] for sample in samples] == first
    assert [sample["chosen_loss_mask"] for sample in samples] == masks
    assert [sample["rejected_input_ids"] for sample in samples] == second


def test_classes_token_types_and_marks_of_any_size_are_kept(tmp_path):
    marks = {"label": [2, 0], "seam": [7, 7], "big": [1 << 40, -3]}
    schema = document_schema("classification", token_types=True)
    flags = [[0, SECOND], [SECOND | TARGET]]
    store = documents_of(tmp_path, [[1, 2], [3]], schema, masks=flags, marks=marks)
    assert plain(store[0]) == {
        "input_ids": [1, 2],
        "token_type_ids": [0, 1],
        "length": 2,
        "label": 2,
    }
    kept = read(store, marks=tuple(marks)).marks
    assert {name: values.tolist() for name, values in kept.items()} == marks


@pytest.mark.parametrize("kind", ["embedded", "paths"])
def test_images_follow_their_documents_and_end_shards(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(document_writer, "SHARD_BYTES", 20)
    images = [[b"a" * 15], [], [b"b" * 3, b"c" * 2], [b"d"]]
    schema = document_schema(images=kind)
    store = documents_of(tmp_path, [[1]] * 4, schema, images=images, shard_tokens=99)
    if kind == "paths":
        images = [[image.decode() for image in some] for some in images]
    assert [store.images(number) for number in range(4)] == images
    assert store.shards.sizes.tolist() == [3, 1]


COLUMNS = {
    "score": [None, None, 1, -2, 2.5, None],
    "id": [1 << 62, 0, None, 3, 4, 5],
    "good": [True, False, None, True, True, True],
    "meta.url/é": [None, None, "", "naïve \ud800", None, "x" * 40_000],
    "point": [[1, 2], None, [3, 4], [5, 6], None, None],
    "nothing": [None] * 6,
}
PER_TOKEN = {"top": [None, None, [[0.5, 1]], [[2, 3]], None, [[4, 5]]]}


def one_by_one(columns, per_token=None):
    def single(given, number):
        return {name: values[number : number + 1] for name, values in (given or {}).items()}

    return [
        in_memory([[n]], columns=single(columns, n), per_token=single(per_token, n))
        for n in range(len(next(iter(columns.values()))))
    ]


@pytest.mark.parametrize("cut", ["nowhere", "shards", "stores"])
def test_columns_keep_values_and_nulls_though_their_types_show_late(tmp_path, cut):
    batches = one_by_one(COLUMNS, PER_TOKEN)
    del batches[0].columns["score"]
    if cut == "stores":
        store = h5store.open([documents_of(tmp_path / f"{n}", [b]) for n, b in enumerate(batches)])
    else:
        store = documents_of(tmp_path, batches, shard_tokens=2 if cut == "shards" else None)
    for name, values in (COLUMNS | PER_TOKEN).items():
        assert [plain(sample)[name] for sample in store] == values
    assert {name: info.describe() for name, info in store.columns.items()} == {
        "score": "float64",
        "id": "int64",
        "good": "bool",
        "meta.url/é": "strings",
        "point": "int64[2]",
        "nothing": "only nulls",
        "top": "float64[2] for each token",
    }
    top = column(store, "top", np.array([5, 0, 2, 5]))
    assert (top.values.tolist(), top.counts.tolist()) == ([[4, 5], [0.5, 1], [4, 5]], [1, 0, 1, 1])
    with pytest.raises(UsageError, match=r"no column 'scor' \(did you mean score\?\).*id, good"):
        column(store, "scor", np.arange(1))
    store.verify()


def test_long_columns_are_read_in_any_order(tmp_path):
    random = np.random.default_rng(0)
    columns = {
        "wide": list(random.random((5000, 20))),
        "text": [f"t{n}" * (n % 9) for n in range(5000)],
    }
    store = documents_of(tmp_path, [[1]] * 5000, columns=columns, shard_tokens=3000)
    for chosen in (np.arange(5000), np.arange(0, 5000, 97), random.integers(0, 5000, 4500)):
        for name, values in columns.items():
            assert np.array_equal(column(store, name, chosen).values, np.array(values)[chosen])


@pytest.mark.parametrize("values", [[1, "a"], [True, 2], [[1], [1, 2]], [-1, 1 << 63]])
def test_a_column_whose_type_changes_is_named(tmp_path, values):
    batches = one_by_one({"odd": values})
    with pytest.raises(DataError, match=r"column 'odd' holds .* for some documents and"):
        documents_of(tmp_path / "one", batches)
    joined = h5store.open([documents_of(tmp_path / f"{n}", [b]) for n, b in enumerate(batches)])
    assert joined[1]["input_ids"] == [1]
    with pytest.raises(UsageError, match="column 'odd' holds"):
        column(joined, "odd", np.arange(2))


@pytest.mark.parametrize(
    ("ids", "content", "message"),
    [
        ([1, 2], {"per_token": {"w": [[0.5]]}}, "'w' has 1 values for a document of 2 tokens"),
        ([1], {"columns": {"length": [3]}}, "'length' has the name of a field"),
        ([1], {"columns": {"z": [1j]}}, "'z' holds complex128"),
        ([70_000], {}, "70000 does not fit in uint16"),
    ],
)
def test_what_cannot_be_stored_is_refused(tmp_path, ids, content, message):
    with pytest.raises(DataError, match=message):
        documents_of(tmp_path, [ids], **content)


def test_the_fingerprint_depends_on_content_and_the_bytes_not_on_batches(tmp_path):
    ids, masks = corpus(2500)
    columns = {"n": list(range(2500)), "s": [None] * 1500 + ["a"] * 1000}
    whole = in_memory(ids, masks=masks, columns=columns)
    pieces = [whole.take(part) for part in np.split(np.arange(2500), [1, 1, 700, 1024, 1031])]

    def made(name, batches, **options):
        return documents_of(tmp_path / name, batches, shard_tokens=30_000, **options)

    store = made("whole", [whole])
    made("pieces", pieces)
    assert files(tmp_path / "whole") == files(tmp_path / "pieces")
    bare = made("bare", [whole._replace(columns={})], compress=True)
    assert bare.fingerprint == store.fingerprint and len(store.shards) > 1


def test_tokens_masks_boundaries_labels_and_images_each_change_the_fingerprint(tmp_path):
    classes, images = document_schema("classification"), document_schema(images="paths")
    variants = [
        ([[1, 2], []], {}),
        ([[1, 3], []], {}),
        ([[], [1, 2]], {}),
        ([[1, 2], []], {"masks": [[0, 1], []]}),
        ([[1]], {"schema": classes, "marks": {"label": [0]}}),
        ([[1]], {"schema": classes, "marks": {"label": [1]}}),
        ([[1]], {"schema": images, "images": [[b"a"]]}),
        ([[1]], {"schema": images, "images": [[b"b"]]}),
    ]
    stores = [
        documents_of(tmp_path / f"{n}", ids, **more) for n, (ids, more) in enumerate(variants)
    ]
    assert len({store.fingerprint for store in stores}) == len(variants)


def test_short_chats_take_at_most_two_and_a_half_bytes_a_token(tmp_path):
    ids, masks = corpus(1000, longest=540)
    documents_of(tmp_path, ids, masks=masks, marks={"first_target": range(1000)})
    assert sum(map(len, files(tmp_path).values())) / sum(map(len, ids)) < 2.5
