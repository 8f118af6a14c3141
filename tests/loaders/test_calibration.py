import pytest
from made import store_of

import h5store
from h5store.loaders import HDF5Dataset, Mixture, calibration_loader

TEXTS = [f"Text {number} " + "word " * (number % 9) for number in range(60)]


def rows(loader):
    return [
        ids[mask.bool()].tolist()
        for batch in loader
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    records = [{"text": text, "title": text[:7]} for text in TEXTS]
    folder = tmp_path_factory.mktemp("documents") / "store"
    return store_of(folder, records, seq_len=None, keep_columns=["title"])


def letters(folder, letter, length, count=40, **settings):
    return store_of(folder / letter, [letter * length] * count, **{"seq_len": None} | settings)


@pytest.mark.parametrize("seq_len", [None, 9])
def test_documents_give_the_rows_that_their_texts_give(store, seq_len):
    options = {"num_samples": 10, "batch_size": 4, "seq_len": seq_len, "shuffle": False}
    from_texts = calibration_loader(TEXTS, "bytes", **options)
    assert rows(calibration_loader(store.path, **options)) == rows(from_texts)


def test_documents_are_chosen_by_the_seed_and_keep_their_texts_and_columns(store):
    def chosen(seed):
        dataset = HDF5Dataset(store, columns=["title"])
        return calibration_loader(dataset, num_samples=10, batch_size=10, seq_len=5, seed=seed)

    loader = chosen(1)
    assert loader.texts == chosen(1).texts != chosen(2).texts
    assert len(set(loader.texts)) == 10
    assert rows(loader) == [[*text.encode()][:5] for text in loader.texts]
    assert next(iter(loader))["title"] == [text[:7] for text in loader.texts]


def test_a_long_document_is_cut_by_default(tmp_path):
    [row] = rows(calibration_loader(letters(tmp_path, "a", 3000, 1), num_samples=1))
    assert len(row) == 2048


def test_full_rows_are_cut_from_the_documents_end_to_end(store):
    stream = [token for text in TEXTS for token in (*text.encode(), 256)]
    windows = [stream[start : start + 64] for start in range(0, len(stream) - 63, 64)]
    with pytest.warns(UserWarning, match=f"only {len(windows)}"):
        loader = calibration_loader(store, seq_len=64, full_rows=True, batch_size=3)
    assert sorted(rows(loader)) == sorted(windows) and rows(loader) != windows
    assert loader.texts == [store.decode(row) for row in rows(loader)]


def test_prompts_are_never_joined(tmp_path):
    records = [{"prompt": text} for text in TEXTS]
    store = store_of(tmp_path / "store", records, seq_len=None, task="prompt")
    options = {"num_samples": 3, "batch_size": 2, "shuffle": False}
    loader = calibration_loader(store, padding_side="left", **options)
    assert rows(loader) == [[*text.encode()] for text in TEXTS[:3]]
    assert next(iter(loader))["attention_mask"][0, 0] == 0
    full = calibration_loader(store, seq_len=20, full_rows=True, **options)
    assert rows(full) == [[*text.encode()][:20] for text in TEXTS[3:6]]


@pytest.mark.parametrize("settings", [{}, {"seq_len": 16}, {"seq_len": 16, "packing": "none"}])
def test_a_mixture_gives_its_shares_in_its_own_order(tmp_path, settings):
    sources = {letter: letters(tmp_path, letter, 7, **settings) for letter in "ab"}
    mixture = Mixture(sources, {"a": 3, "b": 1})
    loader = calibration_loader(mixture, "bytes", num_samples=12, batch_size=5, seq_len=8)
    wanted = [chr(mixture[index]["input_ids"][0]) for index in range(12)]
    assert wanted.count("a") == 9
    assert rows(loader) == [[*(letter * 7).encode(), 256] for letter in wanted]
    assert [text[0] for text in loader.texts] == wanted
    assert len(loader.dataset) == 12


@pytest.mark.parametrize("unit", ["samples", "tokens"])
def test_full_rows_of_a_mixture_follow_its_weights(tmp_path, unit):
    sources = {"a": letters(tmp_path, "a", 3), "b": letters(tmp_path, "b", 31)}
    mixture = Mixture(sources, {"a": 1, "b": 1}, unit=unit)
    loader = calibration_loader(mixture, num_samples=10, seq_len=16, full_rows=True)
    assert sorted(row[0] for row in rows(loader)) == [*b"aaaaabbbbb"]
    assert {len(row) for row in rows(loader)} == {16}


def test_a_source_that_is_too_small_is_named_and_not_repeated(tmp_path):
    sources = {"a": letters(tmp_path, "a", 3, 2), "b": letters(tmp_path, "b", 3)}
    mixture = Mixture(sources, {"a": 1, "b": 1})
    with pytest.warns(UserWarning) as caught:
        loader = calibration_loader(mixture, num_samples=10)
    assert "The share of 'a' is 5 rows, and it has only 2." in [str(w.message) for w in caught]
    assert sorted(row[0] for row in rows(loader)) == [*b"aabbbbb"]
    with pytest.warns(UserWarning, match="num_samples is 0"):
        assert list(calibration_loader(mixture, num_samples=0)) == []
    with pytest.raises(h5store.UsageError, match="'other' must be an HDF5Dataset"):
        calibration_loader(Mixture(sources | {"other": [{}]}))


def test_stores_that_calibration_cannot_use_are_refused_in_its_own_words(tmp_path):
    pairs = store_of(tmp_path / "pairs", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    with pytest.raises(h5store.UsageError, match="preference pairs"):
        calibration_loader(pairs, num_samples=1)
    answers = store_of(tmp_path / "answers", [{"prompt": "a", "completion": "b"}], seq_len=None)
    with pytest.raises(h5store.UsageError, match=r"^full_rows would cut"):
        calibration_loader(answers, num_samples=1, seq_len=2, full_rows=True)
