from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from made import document_schema, documents_of, ids_of, jsonl, store_of
from PIL import Image
from transformers import BertTokenizer

import h5store
from h5store.numpy import Dataset, Loader
from h5store.preprocess import prepare
from h5store.views.packed import pack
from h5store.views.view import View
from h5store.views.without import removals, without

# Each document repeats a letter of its own, so a token tells where it came from.
TEXTS = ["a" * 5, "b" * 19, "c" * 2, "d" * 7, "e", "f" * 11, "g" * 3]
PAD = 256
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def stored(folder, records, **settings):
    return store_of(folder, records, workers=1, **settings)


def origins(store, *lines):
    return [(store.inputs[0].path, line) for line in lines]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("without")
    ids, scores = [list(text.encode()) for text in TEXTS], {"score": [5, 0, 5, 5, 1, 5, 5]}
    records = [{"input_ids": some} for some in ids]
    return {
        "documents": documents_of(folder / "documents", ids, shard_tokens=20, columns=scores),
        "concat": stored(folder / "concat", records, seq_len=8),
    }


def test_an_expression_blanks_the_same_before_or_after_packing(stores):
    documents = View(stores["documents"])
    [first] = without([documents], "score < 3")
    first = View(pack(first, 8, "best-fit"))
    [second] = without([View(pack(documents, 8, "best-fit"))], origins(documents.store, 5, 2))
    assert ids_of(first.store) == ids_of(second.store)
    assert removals(first.store) == removals(second.store) != []


@pytest.mark.parametrize("kind", ["documents", "concat"])
def test_calls_add_up_and_each_leaves_a_digest(stores, kind):
    view = View(stores[kind])
    [once] = without([view], origins(view.store, 1))
    [twice] = without([once], origins(view.store, 3))
    assert removals(view.store) == []
    assert set(removals(once.store)) < set(removals(twice.store))
    assert set(chain(*ids_of(twice.store))) == {*b"bdefg", PAD}
    assert removals(without([once], [])[0].store) == removals(once.store)


def test_an_origin_need_match_in_only_one_of_several_views(stores):
    views = [View(stores["documents"]), View(stores["concat"])]
    documents, rows = without(views, origins(stores["concat"], 2))
    assert documents.store is stores["documents"]
    assert ord("b") not in chain(*ids_of(rows.store))


@pytest.mark.parametrize("kind", ["documents", "concat"])
def test_only_the_rows_of_the_documents_to_remove_are_read(stores, kind, monkeypatch):
    store, rows, real = stores[kind], [], stores[kind].read
    monkeypatch.setattr(store, "read", lambda at, fields: rows.extend(at) or real(at, fields))
    monkeypatch.setattr(store, "read_runs", None)
    assert removals(without([View(store)], origins(store, 4))[0].store)
    assert rows == ([3, 4] if kind == "concat" else [])


@pytest.mark.parametrize(
    ("unwanted", "message"),
    [
        ([("made.jsonl", 2), ("made.jsonl", 8)], "made.jsonl, line 8 made no document"),
        ([("made.json", 2)], r"made.json is not among the inputs \(did you mean made.jsonl"),
        ([("made.jsonl", 0)], "at least 1"),
        ([("made.jsonl", "2")], "whole number"),
        (("made.jsonl", 2), "is no such pair"),
        (3, "an expression or a list"),
        ("score > 9", "No document matches"),
        ("scroe > 9", "has no column"),
    ],
)
def test_what_matches_nothing_is_an_error(stores, unwanted, message):
    with pytest.raises(h5store.UsageError, match=message):
        without([View(stores["documents"])], unwanted)


def test_rows_take_no_expression(stores):
    with pytest.raises(h5store.UsageError, match="by their origins"):
        without([View(stores["concat"])], "tokens > 3")


def test_lines_count_within_each_file_and_a_rejected_one_matches_nothing(tmp_path):
    files = [jsonl(tmp_path / "1.jsonl", ["aa", "", "bb"]), jsonl(tmp_path / "2.jsonl", ["c", "d"])]
    store = prepare(files, tmp_path / "s", tokenizer="bytes", seq_len=16, workers=1)
    [view] = without([View(store)], [(files[1], 1)])
    assert store.decode([i for i in view.store[0]["input_ids"] if i != PAD]) == "aabbd"
    for line in (2, 4):
        with pytest.raises(h5store.UsageError, match=f"line {line} made no document"):
            without([View(store)], [(files[0], line)])


SHAPES = {
    "preference": {"prompt": "q", "chosen": "yes", "rejected": "no"},
    "seq2seq": {"prompt": "q", "completion": "yes"},
    "classification": {"text": "q", "label": 1},
}


@pytest.mark.parametrize("kind", ["rows", "documents", "packed"])
@pytest.mark.parametrize("layout", SHAPES)
def test_a_sample_of_any_layout_goes_whole(tmp_path, layout, kind):
    if kind == "rows":
        classes = {"class_names": "a,b"} if layout == "classification" else {}
        view = View(stored(tmp_path / "s", [SHAPES[layout]] * 2, task=layout, **classes))
    else:
        more = {"marks": {"label": [1, 1]}} if layout == "classification" else {"second": [[3]] * 2}
        view = View(documents_of(tmp_path / "s", [[1, 2]] * 2, document_schema(layout), **more))
        view = View(pack(view, 4)) if kind == "packed" else view
    [blanked] = without([view], origins(view.store, 1))
    before, after = (next(iter(Loader(Dataset(one.store), 2))) for one in (view, blanked))
    assert any(name.endswith("labels") for name in after)
    for name, values in after.items():
        assert np.array_equal(values[1], before[name][1])
        blank = {"labels": -100, "ids": PAD}.get(name.rpartition("_")[2], before[name][0])
        assert (values[0] == blank).all()


@pytest.mark.parametrize(
    "prompts", [("", "", ""), ("", "<image> <image>", ""), ("", "<image>" * 2, "")]
)
def test_a_shared_row_loses_only_that_documents_images(tmp_path, prompts):
    records, images = [], []
    for number, prompt in enumerate(prompts):
        names = [f"{number}-{n}.png" for n in range(max(1, prompt.count("<image>")))]
        for shade, name in enumerate(names):
            Image.new("L", (2, 2), 10 * number + shade).save(tmp_path / name)
        records.append({"image": names, "prompt": prompt or "What?", "completion": "A square."})
        images.append([(tmp_path / name).read_bytes() for name in names])
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "what", "a", "square"]
    tokenizer = BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    settings = {"tokenizer": tokenizer, "image_tokens": 3, "packing": "best-fit"}
    store = stored(tmp_path / "s", records, seq_len=64, **settings)
    assert len(store) == 1
    [view] = without([View(store)], origins(store, 2))
    assert view.store.images(0) == images[0] + images[2]
    assert (view.store[0]["input_ids"] == store.schema.details["image_token_id"]).sum() == 6


def test_a_documents_images_go_from_packed_rows(tmp_path):
    schema = document_schema(images="embedded", details={"image_token_id": 9})
    store = documents_of(tmp_path / "s", [[9, 1], [9, 2]], schema, images=[[b"one"], [b"two"]])
    documents, rows = without(
        [View(store), View(pack(View(store), 4, "best-fit"))], origins(store, 1)
    )
    assert [documents.store.images(number) for number in (0, 1)] == [[], [b"two"]]
    assert rows.store.images(0) == [b"two"]


def test_another_programs_documents_are_named_by_their_numbers():
    path = Path(__file__).parents[1] / "data/token-files/documents.idx"
    view = View(h5store.open(path, tokenizer="bytes"))
    [blanked] = without([view], view.store.origin(1))
    assert set(blanked.store[1]["input_ids"].tolist()) == {view.store.schema.tokenizer.pad_id}
    assert np.array_equal(blanked.store[2]["input_ids"], view.store[2]["input_ids"])
    with pytest.raises(h5store.UsageError, match="needs to know the tokenizer"):
        without([View(h5store.open(path))], view.store.origin(1))


@pytest.mark.parametrize("seq_len", [None, 4096])
def test_the_first_and_last_lines_of_every_task_are_found(tmp_path, seq_len):
    store = stored(tmp_path / "s", ["a" * 3000] * 700, seq_len=seq_len, compact=bool(seq_len))
    firsts = store.shards.edges.tolist()
    assert len({shard.first_line for shard in store.manifest.shards}) > 1
    for row in [*firsts[:-1], *(first - 1 for first in firsts[1:])]:
        [view] = without([View(store)], store.origin(row))
        assert set(view.store[row]["input_ids"].tolist()) == {PAD}
