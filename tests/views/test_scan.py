"""Copies, differences, stable splits and benchmarks' items, against plain Python."""

import json
from collections import Counter, defaultdict

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from made import GPT2, document_schema, documents_of, jsonl, store_of

import h5store
from h5store.numpy import Dataset, Loader, Mixture, Split
from h5store.views.contents import content_hashes

HALVES = {"a": 0.5, "b": 0.5}
TEXTS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=1, max_size=30)


@pytest.fixture(autouse=True, params=["kept", "quick"])
def answers(request, monkeypatch):
    if request.param == "kept":
        monkeypatch.setattr("h5store.storage.answers.WORTH_KEEPING", 0)


def ids(dataset):
    return [tuple(dataset[i]["input_ids"].tolist()) for i in range(len(dataset))]


def made(factory, documents, **content):
    return Dataset(documents_of(factory.mktemp("s") / "s", documents, shard_tokens=9, **content))


def text_store(folder, records, **options):
    return Dataset(store_of(folder, records, seq_len=None, **options))


@settings(max_examples=25)
@given(TEXTS, TEXTS, TEXTS, st.data())
def test_unique_and_difference_agree_with_sets(tmp_path_factory, first, second, third, data):
    wide = document_schema(dtype="uint32")
    joined = made(tmp_path_factory, first) + made(tmp_path_factory, second)
    old = made(tmp_path_factory, third, schema=wide)[::2]
    view = joined.select(data.draw(st.lists(st.integers(0, len(joined) - 1))))
    for new in (joined, view):
        every, known = ids(new), set(ids(old))
        firsts = [at for at, one in enumerate(every) if one not in every[:at]]
        assert [new.unique().origin(i) for i in range(len(firsts))] == list(map(new.origin, firsts))
        assert ids(new.unique()) == list(dict.fromkeys(every))
        assert ids(new.difference(old)) == [one for one in every if one not in known]
        assert ids(new.difference(old).unique()) == ids(new.unique().difference(old))


def test_documents_that_differ_only_in_masks_images_sides_or_class_are_not_equal(tmp_path_factory):
    same = [[1, 2]] * 3
    assert len(made(tmp_path_factory, same, masks=[[0, 1], [1, 1], [0, 1]]).unique()) == 2
    schema = document_schema(images="embedded", details={"image_token_id": 1})
    images = [[b"a", b"b"], [b"ab"], [b"b", b"a"], [b"ab"]]
    store = documents_of(tmp_path_factory.mktemp("s") / "s", [[1]] * 4, schema, images=images)
    assert len(Dataset(store, image_processor=False).unique()) == 3
    pairs = {"second": [[3], [2, 3], [1, 2], [3]], "schema": document_schema("preference")}
    assert len(made(tmp_path_factory, [[1, 2], [1], [3], [1, 2]], **pairs).unique()) == 3
    records = [{"text": "so", "label": label} for label in "xyx"]
    assert len(text_store(tmp_path_factory.mktemp("s") / "s", records).unique()) == 2


def test_megatrons_files_are_compared_with_stores(tmp_path):
    store = text_store(tmp_path / "s", ["a", "bb", "a", "ccc"])
    h5store.export_tokens(store.store, tmp_path / "out")
    [index] = (tmp_path / "out").rglob("*.idx")
    files = Dataset(index, tokenizer="bytes")
    assert ids(files.unique()) == ids(store.unique())
    assert ids(files.difference(store[:2])) == ids(store[3:])
    assert ids(files.split(HALVES, by="content")["a"]) == ids(
        store.split(HALVES, by="content")["a"]
    )


def test_what_cannot_be_compared_is_refused(tmp_path):
    ours, other = (
        text_store(tmp_path / "a", ["a"]),
        text_store(tmp_path / "b", ["a"], tokenizer=GPT2),
    )
    with pytest.raises(h5store.UsageError, match="the tokenizers are bytes"):
        ours.difference(other)
    with pytest.raises(h5store.UsageError, match="the tokenizers are bytes"):
        ours.difference(other.store.path)
    for call in [
        lambda: ours.pack(2).unique(),
        lambda: ours.difference(ours.pack(2)),
        lambda: ours.pack(2).split(HALVES, by="content"),
    ]:
        with pytest.raises(h5store.UsageError, match="before `pack`"):
            call()
    with pytest.raises(h5store.UsageError, match="no column 'url'"):
        ours.split(HALVES, by="url")
    with pytest.raises(h5store.UsageError, match="kept column"):
        ours.with_columns(url=["x"]).split(HALVES, by="url")
    with pytest.raises(h5store.UsageError, match="HDF5Dataset"):
        Split(range(9), HALVES, by="content")


def parts_of(split):
    parts = defaultdict(set)
    for name in split:
        for document in ids(split[name]):
            parts[document].add(name)
    return dict(parts)


@settings(max_examples=20)
@given(TEXTS, TEXTS, st.integers(0, 9))
def test_a_document_keeps_its_part_when_the_corpus_grows(tmp_path_factory, old, more, seed):
    ratios = {"train": 0.6, "val": 0.3, "test": 0.1}
    before = parts_of(made(tmp_path_factory, old).split(ratios, seed, by="content"))
    grown = made(tmp_path_factory, more + old[::-1])
    split = grown.split(dict(reversed(ratios.items())), seed, by="content")
    assert sorted(np.concatenate([split.indices(name) for name in split])) == [*range(len(grown))]
    assert all(len(names) == 1 for names in parts_of(split).values())
    assert before.items() <= parts_of(split).items()


def test_parts_have_their_shares_and_never_change(tmp_path):
    documents = text_store(tmp_path / "s", [f"text {number}" for number in range(4000)])
    split = documents.split({"train": 0.8, "val": 0.1}, by="content")
    assert 3100 < len(split["train"]) < 3300 and 340 < len(split["val"]) < 460
    assert split.indices("val")[:6].tolist() == [4, 18, 23, 30, 32, 34]
    other = documents.split({"train": 0.8, "val": 0.1}, 1, by="content")
    assert len(np.intersect1d(split.indices("val"), other.indices("val"))) < 80
    split.save(tmp_path / "split.yaml")
    assert "by: content" in (tmp_path / "split.yaml").read_text()
    assert (
        Split.load(tmp_path / "split.yaml", documents)["val"].fingerprint
        == split["val"].fingerprint
    )


def test_the_content_hash_is_the_one_in_the_docs(tmp_path):
    def hashed(data):
        return divmod(xxhash.xxh3_128_intdigest(data), 2**64)

    ids, masks = [[1, 2, 3], [1, 2, 3], [200]], [[1, 1, 1], [0, 1, 1], [1]]
    store = documents_of(tmp_path / "s", ids, masks=masks)
    expected = [list(hashed(np.array(one, "<u4").tobytes())) for one in ids]
    expected[1][1] ^= hashed(bytes([2, 3, 3]))[1]
    assert content_hashes(store, np.arange(3)).tolist() == expected


def test_a_split_by_a_column_goes_by_its_values_in_any_type(tmp_path):
    def parts(name, values):
        records = [{"text": f"{name}{at}", "site": value} for at, value in enumerate(values)]
        split = text_store(tmp_path / name, records, keep_columns=["site"]).split(HALVES, by="site")
        return {(values[index], part) for part in split for index in split.indices(part)}

    numbers, names = parts("ints", [*range(40)] * 2), parts("names", [*"abcdefghij"] * 3)
    assert (len(numbers), len(names)) == (40, 10)
    assert numbers < parts("floats", [0.5, *range(40)])
    assert {part for _, part in parts("large", [2**60 + number for number in range(20)])} == {*"ab"}
    assert parts("nulls", [*"abcdefghij", *[None] * 20]) == names | {(None, "a"), (None, "b")}


@pytest.mark.parametrize("shuffle", [None, 3])
def test_the_samples_of_a_record_stay_together(tmp_path, shuffle):
    def parts(name, numbers):
        def pieces(record):
            return [{"text": record["text"] + "!" * count} for count in range(3)]

        texts = [f"{number:02}" for number in numbers]
        store = text_store(tmp_path / name, texts, record_fn=pieces, shuffle=shuffle, workers=1)
        split = store.split(HALVES, by="content")
        return {(one[:2], name) for name in split for one in ids(split[name])}

    assert len(parts("old", range(30))) == 30
    assert parts("old", range(30)) < parts("new", range(50)[::-1])


def slow_contaminated(documents, records):
    def runs(tokens):
        return [tuple(tokens[start : start + 8]) for start in range(len(tokens) - 7)]

    def covered(item, shared):
        return {at + k for at, run in enumerate(runs(item)) if run in shared for k in range(8)}

    records = [[list(text.encode()) for text in record.values()] for record in records]
    counts = Counter(run for record in records for run in {r for i in record for r in runs(i)})
    most = min(10, max(2, sum(any(map(runs, record)) for record in records) - 1))
    own = {run for run, count in counts.items() if count <= most}
    items = [item for record in records for item in record]
    return own, [
        [bytes(i).decode() for i in items if 2 * len(covered(i, shared)) > len(covered(i, own))]
        for shared in (own & set(runs(document)) for document in documents)
    ]


WORDS = st.lists(st.sampled_from(["aaaa", "abab", "bcd", "e", "fghijk"]), max_size=9).map("".join)


@settings(max_examples=40)
@given(
    st.lists(WORDS, min_size=1, max_size=20),
    st.lists(st.fixed_dictionaries({"q": WORDS, "a": WORDS}), min_size=1, max_size=14),
)
def test_decontaminate_agrees_with_sets_of_runs(tmp_path_factory, texts, records):
    documents = made(tmp_path_factory, [[*text.encode()] or [0] for text in texts])[::-1]
    own, held = slow_contaminated(ids(documents), records)
    if not own:
        with pytest.raises(h5store.UsageError, match="could match"):
            documents.decontaminate(records)
        return
    clean = documents.decontaminate(records)
    assert ids(clean) == [one for one, items in zip(ids(documents), held, strict=True) if not items]
    left_out = [at for at, items in enumerate(held) if items]
    for at, entry in zip(left_out, clean.contaminated, strict=True):
        assert entry["origin"] == documents.origin(at) and entry["item"] in held[at]


def test_questions_are_found_under_a_real_tokenizer_and_their_instruction_is_not(tmp_path, caplog):
    rule = "Read the problem below with care, think step by step, and give just the final number. "
    questions = [
        f"{name} buys {at + 3} pears at {at + 7} cents and sells {name}'s plums. What is left?"
        for at, name in enumerate(["Ann", "Bo", "Cy", "Di", "Ed", "Flo"] * 4)
    ]
    test = jsonl(tmp_path / "test.jsonl", [{"q": [rule + one], "a": "42"} for one in questions])
    texts = [f"A quiz:\n{questions[2]} 42", rule * 2, "42", f"{rule}{questions[7]}", "Ann buys 3"]
    documents = text_store(tmp_path / "web", texts, tokenizer=GPT2)
    clean = documents.decontaminate([test])
    assert [clean.origin(at)[0][1] for at in range(len(clean))] == [2, 3, 5]
    assert [entry["item_origin"] for entry in clean.contaminated] == [
        (str(test), 3),
        (str(test), 8),
    ]
    assert "Left out 2 of 5 documents" in caplog.text
    assert len(documents.decontaminate(questions[2])) == 4
    assert len(documents.decontaminate([questions[2], "1/2"])) == 4
    with pytest.raises(h5store.UsageError, match="no such file"):
        documents.decontaminate([questions[2], "my tset.jsonl"])
    test.write_text('{"q": "one"}\n{"q": \n{"q": "two"}\n')
    with pytest.raises(h5store.DataError, match=r"test\.jsonl, line 2"):
        documents.decontaminate(test)


def test_the_views_nest_pack_mix_resume_and_trace(tmp_path):
    texts = [f"{number % 70 * 7919}, {number % 70 * 104729}" for number in range(90)]
    new, old = text_store(tmp_path / "new", texts), text_store(tmp_path / "old", texts[:9])

    def loader():
        clean = new.unique().difference(old).decontaminate([texts[20]])
        split = clean.split(HALVES, by="content")
        sources = {
            "a": split["a"].pack(64, "best-fit"),
            "b": split["b"].pack(64, "best-fit", seed=1),
        }
        return Loader(Mixture(sources, HALVES), 2, shuffle=True)

    first, second = loader(), loader()
    next(iter(first))
    state = json.loads(json.dumps(first.state_dict()))
    second.load_state_dict(state)
    assert [b["input_ids"].tolist() for b in first] == [b["input_ids"].tolist() for b in second]
    for step in range(3):
        assert h5store.trace(state, [old.store, new.store], step, world_size=1) == first.trace(step)
    with pytest.raises(h5store.StateError, match=old.fingerprint):
        h5store.trace(state, new.store, 0)


def test_each_line_of_a_text_file_is_an_item(tmp_path):
    questions = ["Which river is longest?", "Who painted that ceiling?", "How far off is Mars?"]
    (tmp_path / "test.txt").write_text("\n".join(questions))
    store = store_of(tmp_path / "s", ["Clean text.", f"Quiz: {questions[1]}"], seq_len=None)
    [found] = Dataset(store).decontaminate([tmp_path / "test.txt"]).contaminated
    assert (found["item"], found["item_origin"][1]) == (questions[1], 2)


QUESTIONS = ["Which river is longest?", "Who painted that ceiling?", "How far off is Mars?"]


def as_splits(folder):
    datasets = pytest.importorskip("datasets")
    splits = {"train": ["Not one of those at all."], "test": QUESTIONS}
    return datasets.DatasetDict(
        {n: datasets.Dataset.from_dict({"q": q}) for n, q in splits.items()}
    )


def as_folder(folder):
    (folder / "README.md").write_text("A clean text, word for word.")
    jsonl(folder / "train.jsonl", [{"q": QUESTIONS[0]}])
    jsonl(folder / "test.jsonl", [{"q": question} for question in QUESTIONS[1:]])
    return [folder]


def as_file(name, lines):
    def written(folder):
        (folder / name).write_text("\n".join(lines))
        return [folder / name]

    return written


@pytest.mark.parametrize(
    "saved",
    [
        as_splits,
        as_folder,
        as_file("no header.csv", [f"{question},a,b,c,d,A" for question in QUESTIONS]),
        as_file("keys.jsonl", [f'{{"scores": {{"{question}": 1}}}}' for question in QUESTIONS]),
        as_file("LINES.TXT", QUESTIONS),
        as_file("lines.md", QUESTIONS),
        lambda folder: iter(QUESTIONS),
    ],
)
def test_every_question_is_found_however_its_benchmark_is_saved(tmp_path, saved):
    (tmp_path / "benchmark").mkdir()
    store = store_of(tmp_path / "s", ["A clean text, word for word.", *QUESTIONS], seq_len=None)
    clean = Dataset(store).decontaminate(saved(tmp_path / "benchmark"))
    assert [entry["item"] for entry in clean.contaminated] == QUESTIONS
