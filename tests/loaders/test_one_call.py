import itertools
import multiprocessing

import datasets
import pytest
import torch
from made import GPT2, SMOLLM, jsonl, pretrained, store_of

import h5store
from h5store.loaders import HDF5Dataset, RestartableDataLoader, calibration_loader, text_loader

TEXTS = [f"Text {number} " + "word " * (number % 9) for number in range(200)]


def rows(loader):
    return [
        ids[mask.bool()].tolist()
        for batch in loader
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]


def encoded(texts, width=2048):
    return [[*text.encode(), 256][:width] for text in texts]


@pytest.fixture
def corpus(tmp_path):
    return jsonl(tmp_path / "corpus.jsonl", TEXTS)


@pytest.fixture(params=["texts", "file", "dataset", "stream", "generator", "store", "view"])
def source(request, tmp_path, corpus):
    """A function that gives TEXTS anew, with empty ones among them where that can be."""
    untidy = ["", *TEXTS[:3], " \n", None, *TEXTS[3:]]
    table = datasets.Dataset.from_dict({"text": untidy, "label": [0] * len(untidy)})
    store = store_of(tmp_path / "store", TEXTS, seq_len=64, packing="none")
    return {
        "texts": lambda: untidy,
        "file": lambda: jsonl(corpus, table.to_list()),
        "dataset": lambda: table,
        "stream": table.to_iterable_dataset,
        "generator": lambda: iter(untidy),
        "store": lambda: store.path,
        "view": lambda: HDF5Dataset(store)[:],
    }[request.param]


def test_every_source_gives_its_rows_in_order_or_by_seed(source):
    def chosen(**options):
        return calibration_loader(source(), "bytes", num_samples=10, batch_size=4, **options)

    assert rows(chosen(shuffle=False)) == encoded(TEXTS[:10])
    assert rows(chosen(shuffle=False, seq_len=9)) == encoded(TEXTS[:10], 9)
    loader = chosen(seed=1)
    next(iter(loader))  # as a quantizer peeks
    found = rows(loader)
    assert found == rows(loader) == rows(chosen(seed=1))
    assert sorted(found) != sorted(rows(chosen(seed=2)))
    assert len(loader) == 3 and len(set(map(tuple, found))) == 10
    assert found == encoded(text.removesuffix("<eos>") for text in loader.texts)
    batch = next(iter(loader))
    assert batch["input_ids"].shape == (4, max(map(len, found[:4])))
    assert torch.equal(batch["labels"] == -100, batch["attention_mask"] == 0)


def test_too_many_warns_and_gives_all_and_zero_gives_none(source):
    with pytest.warns(UserWarning, match="num_samples is 500, but there are only 200"):
        assert sorted(rows(calibration_loader(source(), "bytes", num_samples=500))) == sorted(
            encoded(TEXTS)
        )
    with pytest.warns(UserWarning, match="num_samples is 0"):
        assert list(calibration_loader(source(), "bytes", num_samples=0)) == []


def test_full_rows_have_no_padding(tmp_path, corpus):
    tokenizer = pretrained("FacebookAI/roberta-base")
    loader = calibration_loader(
        corpus, tokenizer, num_samples=12, seq_len=32, batch_size=5, full_rows=True
    )
    stream = [
        i for text in loader.texts for i in tokenizer(text).input_ids
    ]  # each with BOS and EOS
    assert rows(loader) == [stream[at : at + 32] for at in range(0, 12 * 32, 32)]

    store = store_of(tmp_path / "s", TEXTS, seq_len=50)
    full = store.info()["tokens"] // 128
    with pytest.warns(UserWarning, match=f"only {full}"):
        loader = calibration_loader(store, seq_len=128, full_rows=True, batch_size=7)
    assert [len(row) for row in rows(loader)] == [128] * full


@pytest.mark.parametrize(("shuffle", "most"), [(False, 20), (True, 80)])
def test_an_endless_stream_is_read_no_further_than_needed(shuffle, most):
    counter = itertools.count()
    endless = ({"text": f"text {number}"} for number in counter)
    assert len(calibration_loader(endless, "bytes", num_samples=20, shuffle=shuffle)) == 20
    assert next(counter) == most


def test_one_long_document_fills_every_row_only_if_it_must():
    options = {"num_samples": 3, "seq_len": 4, "full_rows": True}
    texts = [letter * 50 for letter in "abc"]
    assert sorted(rows(calibration_loader(texts, "bytes", **options))) == encoded(texts, 4)
    assert rows(calibration_loader(texts[:1], "bytes", **options)) == [[97] * 4] * 3


def test_a_file_is_sampled_from_end_to_end(corpus):
    texts = calibration_loader(corpus, "bytes", num_samples=20).texts
    assert max(map(TEXTS.index, texts)) > 150


def test_tokenized_data_passes_through_and_chats_are_rendered():
    table = datasets.Dataset.from_dict({"input_ids": [[70_000, 2, 3], [4]], "text": ["a", "b"]})
    loader = calibration_loader(table, num_samples=2, batch_size=2, shuffle=False, seq_len=2)
    assert rows(loader) == [[70_000, 2], [4]]
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    loader = calibration_loader([{"messages": chat}], pretrained(SMOLLM), num_samples=1)
    assert rows(loader) == [pretrained(SMOLLM).apply_chat_template(chat).input_ids]


def test_ids_may_be_tensors_and_the_first_texts_null():
    records = [{"input_ids": torch.tensor([65, 66]), "label": 1}]
    assert rows(calibration_loader(records, num_samples=1)) == [[65, 66]]
    records = [{"id": 1, "text": None}] * 40 + [{"id": 2, "text": "a"}]
    assert calibration_loader(records, "bytes", num_samples=1, shuffle=False).texts == ["a"]


def test_a_store_of_another_tokenizer_is_refused(tmp_path):
    store = store_of(tmp_path / "s", TEXTS)
    assert len(calibration_loader([store, store], "bytes", num_samples=2)) == 2
    with pytest.raises(h5store.UsageError, match="holds the ids of bytes"):
        calibration_loader(store, pretrained(GPT2))


def test_text_loader_refuses_long_answers_until_it_is_told_what_to_do(tmp_path):
    records = [{"prompt": "a", "completion": "b" * 50}, {"prompt": "a" * 50, "completion": "b"}]
    with pytest.raises(h5store.DataError, match="overlong"):
        text_loader(records, "bytes", 4, cache_dir=tmp_path)
    for _ in range(2):  # from the cache too
        with pytest.warns(UserWarning, match=r"left out: 1 \(no target\)"):
            loader = text_loader(records, "bytes", 4, overlong="truncate", cache_dir=tmp_path)
        assert rows(loader) == [[*b"abbb"]]


def test_calibration_is_the_first_choice_of_split_and_train_the_second(tmp_path, monkeypatch):
    parts = {
        name: datasets.Dataset.from_dict({"body": [name + n for n in "01"]})
        for name in ("test", "train", "calibration")
    }
    every = datasets.DatasetDict(parts)

    def first(source, **options):
        return calibration_loader(
            source, "bytes", num_samples=1, shuffle=False, text_column="body", **options
        ).texts[0]

    assert first(every) == "calibration0"
    assert first(datasets.DatasetDict(test=parts["test"], train=parts["train"])) == "train0"
    assert first(every, split="test[50%:]") == "test1"
    assert first(every, split=["test", "train[1:]", "train[:1]"]) == "train1"
    assert first(every, split={"train": "train", "calibration": "test[1:]"}) == "test1"
    with pytest.raises(h5store.UsageError, match="no split 'valid'"):
        first(every, split="valid")

    stores = store_of(tmp_path / "s", TEXTS, splits="train=0.5,calibration=0.5")
    wanted = rows(calibration_loader(stores["calibration"], num_samples=3))
    assert rows(calibration_loader(tmp_path / "s", num_samples=3)) == wanted
    assert rows(calibration_loader(stores, num_samples=3)) == wanted
    monkeypatch.setenv("HOME", str(tmp_path))
    assert rows(calibration_loader("~/s", num_samples=3)) == wanted


def test_collate_fn_and_device_are_honoured(corpus):
    lengths = calibration_loader(corpus, "bytes", num_samples=3, batch_size=2, collate_fn=len)
    assert list(lengths) == [2, 1]
    [batch] = calibration_loader(corpus, "bytes", num_samples=1, device="meta")
    assert batch["input_ids"].is_meta


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("gone.jsonl", {}, "no such file"),
        (["gone.jsonl"], {}, "no such file"),
        ([{"body": "a"}], {}, "columns are: body"),
        ([{"text": "a"}, {"text": 5}], {"shuffle": False}, "line 2: the text is 5"),
        (["a"], {"tokenizer": None}, "pass a tokenizer"),
        (["a"], {"limit": 3}, "takes no limit"),
        (["a"], {"seq_len": 0}, "seq_len=0"),
        (["no/folder/"], {}, "no such file"),
        (["a"], {"num_samples": -1}, "not -1"),
        (["a"], {"num_samples": 1, "sequence_length": 5}, "sequence_length"),
    ],
)
def test_what_cannot_be_loaded_is_an_error(given, options, message):
    with pytest.raises(h5store.Error, match=message):
        calibration_loader(given, **{"tokenizer": "bytes"} | options)


@pytest.mark.slow
def test_text_loader_gives_every_token_in_padded_rows_and_resumes(tmp_path, corpus):
    tokenizer = pretrained(GPT2)
    loader = text_loader(corpus, tokenizer, seq_len=8, cache_dir=tmp_path / "cache")
    assert isinstance(loader, RestartableDataLoader)
    assert (loader.batch_size, loader.num_workers) == (8, 2)
    batch = next(iter(loader))
    assert set(batch["input_ids"][batch["attention_mask"] == 0].tolist()) == {50_256}
    again = text_loader(corpus, tokenizer, seq_len=8, num_workers=0, cache_dir=tmp_path / "cache")
    again.load_state_dict(loader.state_dict())
    whole = [[*tokenizer(text).input_ids, 50_256] for text in TEXTS]
    wanted = [ids[start : start + 8] for ids in whole for start in range(0, len(ids), 8)]
    assert sorted(rows([batch, *again])) == sorted(wanted)


def test_the_cache_is_keyed_by_content_and_settings(tmp_path, corpus, monkeypatch):
    monkeypatch.setenv("H5STORE_CACHE", str(tmp_path / "cache"))

    def made(source, seq_len=16):
        store = text_loader(source, "bytes", seq_len, num_workers=0).dataset.store
        return store.path, (tmp_path / store.path / "manifest.json").stat().st_mtime_ns

    first = made(corpus)
    assert made(corpus) == made(corpus.rename(tmp_path / "moved.jsonl")) == first
    assert made(TEXTS) == made(iter(TEXTS))
    assert len({first, made(TEXTS), made(TEXTS, 17), made(jsonl(corpus, TEXTS[1:]))}) == 4


def test_text_loader_takes_a_data_set_by_name(tmp_path):
    (folder := tmp_path / "data").mkdir()
    jsonl(folder / "train.jsonl", [{"body": "learn"}])
    jsonl(folder / "test.jsonl", [{"body": "check"}])
    options = {"text_column": "body", "num_workers": 0, "cache_dir": tmp_path / "cache"}
    assert rows(text_loader(f"hf:{folder}", "bytes", **options)) == encoded(["learn"])
    assert rows(text_loader(f"hf:{folder}", "bytes", split="test", **options)) == encoded(["check"])


def _rank(rank, source, cache, barrier, results):
    barrier.wait()
    options = {"shuffle": False, "num_workers": 0, "rank": rank, "world_size": 3}
    loader = text_loader(source, "bytes", 16, 1, cache_dir=cache, **options)
    [shard, *_] = sorted(cache.glob("*/shard-*"))
    results.put((rank, rows([loader.peek()]), shard.stat().st_ino))


@pytest.mark.slow
def test_one_rank_prepares_and_the_others_wait(tmp_path):
    source = jsonl(tmp_path / "big.jsonl", TEXTS * 100)
    fork = multiprocessing.get_context("fork")
    shared = (source, tmp_path / "cache", fork.Barrier(3), results := fork.Queue())
    ranks = [fork.Process(target=_rank, args=(rank, *shared)) for rank in range(3)]
    for process in ranks:
        process.start()
    found = sorted(results.get(timeout=120) for _ in ranks)
    for process in ranks:
        process.join()
    assert [first for _, [first], _ in found] == encoded(TEXTS[:3], 16)
    assert len({inode for *_, inode in found}) == 1


def test_one_long_text_gives_seeded_windows_with_their_own_texts():
    text = "".join(f"{number:07d} " for number in range(500))
    options = {"num_samples": 5, "seq_len": 8, "full_rows": True}
    one, same, other = (calibration_loader([text], "bytes", seed=s, **options) for s in (1, 1, 2))
    assert one.texts == same.texts != other.texts
    assert [list(window.encode()) for window in one.texts] == rows(one)
    assert len(set(one.texts)) == 5 and max(map(text.index, one.texts)) > 1000


def test_text_loader_passes_on_the_summarys_warnings_from_its_cache_too(tmp_path):
    for _ in range(2):
        with pytest.warns(UserWarning, match="98% of the tokens were dropped"):
            text_loader(["long " * 100], "bytes", 8, cache_dir=tmp_path, overlong="truncate")
