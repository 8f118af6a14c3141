import json
import random
import warnings

import numpy as np
import pytest
from made import documents_of, ids_of, read, store_of, summary
from PIL import Image
from transformers import BertTokenizer

import h5store
from h5store.order.selection import Sampled
from h5store.views.packed import pack
from h5store.views.recipes import rebuild
from h5store.views.view import View
from h5store.views.where import where

WORDS = ["a", "the", "cat", "dog", "sat", "on", "mat", "tree"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def bert(side="right"):
    """A tokenizer that puts [CLS] and [SEP] around a text, and has an EOS beside them."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "</s>", *WORDS]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return BertTokenizer(vocab=vocabulary, eos_token="</s>", truncation_side=side)


def records_of(shape, folder):
    rng = random.Random(0)

    def text(most):
        return " ".join(rng.choices(WORDS, k=rng.randrange(most)))

    def image():
        name = f"{rng.randrange(256)}.png"
        Image.new("L", (2, 2), int(name[:-4])).save(folder / name)
        return name

    def preference():
        shared = text(9)
        return {"prompt": text(9), "chosen": shared + text(3), "rejected": shared + text(3)}

    def masked_ids():
        ids = rng.choices(range(6, 14), k=rng.randrange(20))
        return {"input_ids": ids, "loss_mask": [int(rng.random() < 0.15) for _ in ids]}

    def chat():
        turns = [("user", text(6)), ("assistant", f"a {text(6)}")]
        return {"messages": [{"role": role, "content": said} for role, said in turns]}

    make = {
        "text": lambda: {"text": text(30)},
        "completion": lambda: {"prompt": text(14), "completion": f" {text(9)}"},
        "chat": chat,
        "masked ids": masked_ids,
        "images": lambda: {"image": image(), "prompt": f"{text(12)} <image>", "completion": " a"},
        "preference": preference,
        "class": lambda: {"text": text(20), "label": rng.randrange(2)},
        "pair": lambda: {"sentence1": text(12), "sentence2": text(12), "label": rng.randrange(2)},
        "seq2seq": lambda: {"prompt": text(20), "completion": text(14)},
    }[shape]
    return [make() for _ in range(60)]


ALONE = [("none", "truncate"), ("none", "drop")]
SHARED = [*ALONE, ("best-fit", "truncate"), ("best-fit", "drop")]
SHAPES = {
    "text": ([*SHARED, ("none", None), ("concat", "truncate"), ("concat", "drop")], {}),
    "completion": (SHARED, {}),
    "chat": (SHARED[2:], {"chat_template": "plain"}),
    "masked ids": (ALONE[:1], {}),
    "images": (SHARED[2:], {"image_tokens": 3}),
    "preference": (ALONE, {}),
    "class": ([*ALONE[1:], (None, None)], {}),
    "pair": ([*ALONE[1:], (None, None)], {}),
    "seq2seq": (ALONE, {"task": "seq2seq"}),
}


@pytest.mark.parametrize(
    ("shape", "side"),
    [(shape, "right") for shape in SHAPES] + [(shape, "left") for shape in ("text", "pair")],
)
def test_packed_rows_are_those_that_prepare_stores(tmp_path, shape, side):
    choices, settings = SHAPES[shape]
    records, settings = records_of(shape, tmp_path), settings | {"tokenizer": bert(side)}
    documents = store_of(tmp_path / "s", records, seq_len=None, workers=1, **settings)
    lengths = {"seq_len": 12} | ({"target_seq_len": 7} if shape == "seq2seq" else {})
    for number, (packing, overlong) in enumerate(choices):
        fit = lengths | {"packing": packing, "overlong": overlong}
        stored = store_of(tmp_path / str(number), records, workers=1, **fit | settings)
        packed = pack(View(documents), **fit)
        assert len(packed) == len(stored)
        for row in range(len(stored)):
            np.testing.assert_equal(packed[row], stored[row])
            assert [at for _, at in packed.origin(row)] == [at for _, at in stored.origin(row)]
            assert packed.images(row) == stored.images(row)
        for name in ("documents", "documents_truncated", "tokens", "padding_tokens"):
            assert packed.counts[name] == summary(stored)[name]
        lost = sum(packed.counts["tokens_dropped"].values())
        assert packed.counts["tokens"] + lost == summary(documents)["tokens"]
        both = read(h5store.open([stored, packed]), [0, len(stored)]).sequences[0]
        assert np.array_equal(*np.split(both.ids, 2))


@pytest.mark.parametrize("side", ["right", "left"])
def test_pairs_are_truncated_as_transformers_does(tmp_path, side):
    tokenizer = bert(side)
    records = [one for one in records_of("pair", tmp_path) if one["sentence1"] and one["sentence2"]]
    documents = store_of(tmp_path / "s", records, seq_len=None, workers=1, tokenizer=tokenizer)
    for seq_len in (9, 10):
        packed = pack(View(documents), seq_len)
        for row, one in enumerate(records):
            texts = one["sentence1"], one["sentence2"]
            wanted = tokenizer(*texts, truncation=True, max_length=seq_len, padding="max_length")
            for name in ("input_ids", "token_type_ids"):
                assert packed[row][name].tolist() == wanted[name]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "text"
    return store_of(folder, ["abc", "defghijklmno", "p"], seq_len=None, workers=1)


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    pairs = [("q", "a"), ("a long question", "b"), ("q", "a long answer")]
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    return store_of(tmp_path_factory.mktemp("packed") / "answers", records, seq_len=None, workers=1)


def test_each_store_of_a_join_is_truncated_by_its_own_rules(text, answers):
    joined = View.join([View(text), View(answers)])
    assert pack(joined, 32).fit.packing == "none"
    rows = pack(joined, 8, overlong="truncate")
    texts = [rows.decode(rows[row]["input_ids"][:3]) for row in (0, 1, 4)]
    assert (len(rows), texts) == (5, ["abc", "def", "qa "])
    assert rows.counts["dropped"] == {"no target": 1}
    with pytest.raises(h5store.UsageError, match="into fragments"):
        pack(joined, 8, "concat")


def test_opening_at_a_length_packs(text):
    assert h5store.open(text.path, seq_len=4).fingerprint == pack(View(text), 4).fingerprint
    assert h5store.open(text.path, seq_len=1).counts["rows"] == 19
    joined = pack(View.join([View(text)] * 2), 4)
    assert h5store.open([text.path] * 2, seq_len=4).fingerprint == joined.fingerprint
    again = h5store.open(pack(View(text), 4, "best-fit", seed=1), seq_len=6)
    assert again.fingerprint == pack(View(text), 6, "best-fit", seed=1).fingerprint


def test_losses_are_told_in_one_warning(text, answers):
    with pytest.warns(UserWarning, match="1 dropped .no target. and 1 cut short") as told:
        pack(View(answers), 8, overlong="truncate")
    assert len(told) == 1
    assert "loses 24 tokens" in str(told[0].message)
    with pytest.warns(UserWarning, match="padding. Pass packing='best-fit'"):
        pack(View(text), 64, "none")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pack(View(text), 4)


def test_best_fit_from_a_bucket_warns_unless_there_is_a_cache(text, tmp_path):
    import fsspec

    fsspec.filesystem("memory").put(text.path, "/packed", recursive=True)
    with pytest.warns(UserWarning, match="Pass cache_dir"):
        pack(View(h5store.open("memory://packed")), 4, "best-fit")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pack(View(h5store.open("memory://packed")), 4)
        pack(View(h5store.open("memory://packed", cache_dir=tmp_path)), 4, "best-fit")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 0}, "seq_len must be at least 1"),
        ({"seq_len": 2**40}, "seq_len must be at most"),
        ({"seq_len": 2}, "3 of the 3 documents .* are longer than a row of 2.*overlong='drop'"),
        ({"seq_len": 2, "overlong": "drop"}, "No document is left in rows of 2"),
        ({"packing": "best_fit"}, "packing='concat' or 'best-fit' or 'none', not 'best_fit'"),
        ({"packing": "concat"}, "into fragments. Use packing='best-fit'"),
        ({"overlong": "split"}, "Use overlong='truncate' or 'drop'"),
        ({"target_seq_len": 4}, "is for seq2seq"),
        ({"seed": 0.5}, "seed must be a whole number"),
    ],
)
def test_bad_choices_are_refused(answers, options, message):
    with pytest.raises(h5store.UsageError, match=message):
        pack(View(answers), **{"seq_len": 32} | options)


def test_rows_cannot_be_packed_again(text):
    with pytest.raises(h5store.UsageError, match="pack needs documents"):
        pack(View(pack(View(text), 4)), 8)


def test_a_recipe_makes_the_same_rows_again(tmp_path):
    ids = [[number] * (number % 7 + 1) for number in range(40)]
    store = documents_of(tmp_path / "s", ids, columns={"score": [n % 3 for n in range(40)]})
    chosen = where(View(store).picked(Sampled(40, 30, 0, "s")), "score > 0")
    rows = View(pack(View.join([chosen, View(store)]), 6, "best-fit", "truncate", seed=3))
    view = rows.picked(Sampled(rows.size, 9, 0, "s"))
    again = rebuild(json.loads(json.dumps(view.recipe)), {store.fingerprint: store}, 9)
    assert again.fingerprint == view.fingerprint
    assert ids_of(again.store) == ids_of(rows.store)
    for step in (["pack"], ["pack", [0], "none", "drop", None], ["pack", [4], "x", "drop", None]):
        with pytest.raises(h5store.StateError, match="damaged"):
            rebuild([step, store.fingerprint], {store.fingerprint: store})


@pytest.mark.parametrize("seq_len", [2, 5, 32, 500])
def test_another_seq_len_gives_the_rows_of_preparing_with_it(tmp_path, seq_len):
    texts = [f"{n}" * n for n in range(1, 15)]
    cut = h5store.open(store_of(tmp_path / "b", texts), seq_len=seq_len)
    np.testing.assert_equal(list(cut), list(store_of(tmp_path / "a", texts, seq_len=seq_len)))
