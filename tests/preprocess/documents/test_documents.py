"""Without --seq-len, `prepare` writes whole documents."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from faults import contents, corpus
from made import GPT2, SMOLLM, jsonl, pretrained, summary
from PIL import Image

from h5store import UsageError
from h5store.preprocess import prepare

pytestmark = pytest.mark.filterwarnings("ignore::h5store.preprocess.api.SummaryWarning")
BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
WORDS = ["A river.", "Stones of the north sing", "seven", "Naïve café, 東京!"]


def turns(word):
    return [{"role": "user", "content": f"Say {word}"}, {"role": "assistant", "content": word}]


def with_eos(tokenizer, text):
    return [*tokenizer(text).input_ids, tokenizer.eos_token_id]


def chat_ids(tokenizer, word):
    return tokenizer.apply_chat_template(turns(word), return_dict=True)["input_ids"]


# The tokenizer, a record for a word, and transformers' ids for each of its sequences.
SHAPES = {
    "text": (GPT2, lambda w: {"text": w}, lambda t, w: {"": with_eos(t, w)}),
    "tokens": (
        BERT,
        lambda w: {"input_ids": [1, 2, len(w)], "labels": [-100, 2, len(w)]},
        lambda t, w: {"": [1, 2, len(w)]},
    ),
    "completion": (
        GPT2,
        lambda w: {"prompt": "Say: ", "completion": w},
        lambda t, w: {"": with_eos(t, f"Say: {w}")},
    ),
    "chat": (SMOLLM, lambda w: {"messages": turns(w)}, lambda t, w: {"": chat_ids(t, w)}),
    "preference": (
        GPT2,
        lambda w: {"prompt": "Say:", "chosen": f" {w}", "rejected": " no"},
        lambda t, w: {"chosen_": with_eos(t, f"Say: {w}"), "rejected_": with_eos(t, "Say: no")},
    ),
    "pairs to classify": (
        BERT,
        lambda w: {"premise": w, "hypothesis": "So it is", "label": len(w) % 2},
        lambda t, w: {"": t(w, "So it is").input_ids},
    ),
    "seq2seq": (
        T5,
        lambda w: {"source": f"Say {w}", "target": w},
        lambda t, w: {"": t(f"Say {w}").input_ids, "target_": t(text_target=w).input_ids},
    ),
}


def assert_same_as_rows(documents, rows):
    assert len(documents) == len(rows)
    for number, (document, row) in enumerate(zip(documents, rows, strict=True)):
        assert document.keys() == row.keys()
        for name, values in document.items():
            assert np.array_equal(values, row[name][: len(values)] if values.ndim else row[name])
        assert documents.origin(number) == rows.origin(number)
        assert documents.images(number) == rows.images(number)
    assert summary(documents)["target_tokens"] == summary(rows)["target_tokens"]


@pytest.mark.parametrize("shape", SHAPES)
def test_documents_have_transformers_ids_and_the_masks_of_rows(tmp_path, shape):
    name, record, expected = SHAPES[shape]
    tokenizer, records = pretrained(name), [record(word) for word in WORDS]
    documents = prepare(records, tmp_path / "documents", tokenizer=tokenizer, fast_tokenizer=False)
    assert documents.info()["format_version"] == 2
    for document, word in zip(documents, WORDS, strict=True):
        for prefix, ids in expected(tokenizer, word).items():
            assert document[f"{prefix}input_ids"].tolist() == ids
    options = {"seq_len": 64, "packing": "none"}
    rows = prepare(records, tmp_path / "rows", tokenizer=tokenizer, fast_tokenizer=False, **options)
    assert_same_as_rows(documents, rows)
    assert prepare(documents, tmp_path / "later", **options).fingerprint == rows.fingerprint


@pytest.mark.parametrize("mode", ["embedded", "paths"])
def test_images_stay_with_their_documents(tmp_path, mode):
    for number in range(4):
        Image.new("RGB", (4, 4), (number, 0, 0)).save(tmp_path / f"{number}.png")
    records = [{"image": f"{number}.png", "caption": WORDS[number]} for number in range(4)]
    source = jsonl(tmp_path / "in.jsonl", records)
    options = {"tokenizer": pretrained(BERT), "image_tokens": 3, "image_mode": mode}
    documents = prepare(source, tmp_path / "documents", fast_tokenizer=False, **options)
    rows = prepare(source, tmp_path / "rows", seq_len=32, fast_tokenizer=False, **options)
    assert_same_as_rows(documents, rows)
    shuffled = prepare(documents, tmp_path / "shuffled", shuffle=1)
    for number in range(4):
        [(_, line)], [image] = shuffled.origin(number), shuffled.images(number)
        opened = Image.open(io.BytesIO(image) if mode == "embedded" else tmp_path / image)
        assert opened.getpixel((0, 0))[0] == line - 1


def test_the_bytes_are_the_same_wherever_tasks_run(tmp_path):
    source = corpus(tmp_path / "in.jsonl")
    options = {"tokenizer": "bytes", "shuffle": 5, "compress": True, "keep_columns": ["text"]}
    options["splits"] = {"train": 0.8, "val": 0.2}
    prepare(source, tmp_path / "one", workers=1, **options)
    with ThreadPoolExecutor(3) as executor:
        prepare(source, tmp_path / "threads", executor=executor, **options)
    for part in ("1/2", "0/2"):
        prepare(source, tmp_path / "parts", part=part, **options)
    assert contents(tmp_path / "one") == contents(tmp_path / "threads")
    assert contents(tmp_path / "one") == contents(tmp_path / "parts")


def test_compression_and_columns_leave_the_fingerprint_alone(tmp_path):
    records = [{"text": f"the text {number} " * 40, "id": number} for number in range(200)]
    plain = prepare(records, tmp_path / "plain", tokenizer="bytes")
    small = prepare(
        records, tmp_path / "small", tokenizer="bytes", compress=True, keep_columns="id"
    )
    assert small.fingerprint == plain.fingerprint
    assert small.info()["bytes"] < plain.info()["bytes"] / 5
    assert small.decode(small[7]["input_ids"]) == records[7]["text"] + "<eos>"


@pytest.mark.parametrize("rows", [{}, {"seq_len": 16, "packing": "none"}])
def test_a_seed_shuffles_whole_documents_with_their_origins(tmp_path, rows):
    records = [{"text": str(number)} for number in range(1, 301)]
    orders = []
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        store = prepare(records, tmp_path / name, tokenizer="bytes", shuffle=seed, **rows)
        order = [int(bytes(one["input_ids"][: one["length"] - 1].tolist())) for one in store]
        assert [store.origin(number)[0][1] for number in range(300)] == order
        assert sorted(order) == list(range(1, 301)) != order
        orders.append(order)
    assert orders[0] == orders[1] != orders[2]


def test_bad_records_are_listed_and_lengths_are_summed_up(tmp_path):
    source = jsonl(tmp_path / "in.jsonl", ["ab", {"text": 7}, "", "cd", "efgh"])
    store = prepare(source, tmp_path / "s", tokenizer="bytes", on_error="skip")
    assert [record["line"] for record in store.rejected()] == [2]
    assert [store.origin(number)[0][1] for number in range(3)] == [1, 4, 5]
    assert summary(store)["lengths"] == {"3": 2, "5": 1}


@pytest.mark.parametrize(
    "options",
    [
        {"packing": "best-fit"},
        {"overlong": "drop"},
        {"target_seq_len": 8},
        {"seq_len": 8, "compress": True},
        {"seq_len": 8, "keep_columns": ["id"]},
    ],
)
def test_options_for_the_other_kind_of_store_name_pack(tmp_path, options):
    with pytest.raises(UsageError, match=r"dataset\.pack\("):
        prepare([{"text": "a", "id": 1}], tmp_path / "s", tokenizer="bytes", **options)
    assert not (tmp_path / "s").exists()
