import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made import GPT2, SMOLLM, documents, pretrained, store_of, summary
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

import h5store
from h5store.packing.plans import best_fit
from h5store.preprocess.tokenize import encoding, fast_bpe

BERT, ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
XLMR, T5 = "FacebookAI/xlm-roberta-base", "google-t5/t5-small"
CUT = {"packing": "none", "overlong": "truncate"}
TEXTS = [
    "Plain words, and a number: 20481024.",
    "  leading and trailing space  ",
    "line one\r\nline two\n\n\n\tindented",
    "naïve cafe\u0301, 東京, 한국어, العربية, 👩\u200d🔬\u2028end",
    "I'LL do it; they've 3.14159 x**2 </div>",
    "long " * 300,
]


def with_eos(tokenizer, text):
    ids, eos = tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id
    return ids if eos in (None, ids[-1]) else [*ids, eos]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "engine"),
    [
        (GPT2, "fastokens"),
        (ROBERTA, "fastokens"),
        (SMOLLM, "fastokens"),
        (BERT, "tokie"),
        (XLMR, "tokie"),
        (T5, "tokie"),
    ],
)
def test_ids_and_truncation_equal_transformers(tmp_path, name, engine):
    tokenizer = pretrained(name)
    store = store_of(tmp_path / "whole", TEXTS, tokenizer=tokenizer, seq_len=64)
    assert documents(store) == [with_eos(tokenizer, text) for text in TEXTS]
    assert summary(store)["engine"] == engine
    assert store[0]["input_ids"].dtype == (np.uint32 if name == XLMR else np.uint16)

    cut = store_of(tmp_path / "cut", TEXTS, tokenizer=tokenizer, seq_len=12, **CUT)
    assert documents(cut) == [
        whole if len(whole) <= 12 else tokenizer(text, truncation=True, max_length=12).input_ids
        for text in TEXTS
        for whole in [with_eos(tokenizer, text)]
    ]


def test_truncation_keeps_the_side_that_the_tokenizer_keeps(tmp_path):
    tokenizer = copy.deepcopy(pretrained(BERT))
    tokenizer.truncation_side = "left"
    store = store_of(tmp_path / "s", TEXTS[:1], tokenizer=tokenizer, seq_len=6, **CUT)
    assert documents(store) == [tokenizer(TEXTS[0], truncation=True, max_length=6).input_ids]


def test_a_tokenizer_written_in_python_works(tmp_path):
    tokenizer = ByT5Tokenizer()
    store = store_of(tmp_path / "s", TEXTS, tokenizer=tokenizer)
    assert summary(store)["engine"] == "transformers"
    assert documents(store) == [tokenizer(text).input_ids for text in TEXTS]
    assert store.decode(store[0]["input_ids"]) == TEXTS[0][:16]


def test_the_fast_engine_can_be_turned_off(tmp_path):
    fast = store_of(tmp_path / "fast", TEXTS, tokenizer=pretrained(GPT2))
    slow = store_of(tmp_path / "slow", TEXTS, tokenizer=pretrained(GPT2), fast_tokenizer=False)
    assert (summary(slow)["engine"], slow.fingerprint) == ("tokenizers", fast.fingerprint)


def test_a_task_falls_back_when_the_fast_engine_is_wrong_on_its_text(tmp_path, monkeypatch):
    right = fast_bpe.FastBpeEngine.encode

    def wrong(self, texts, target=False):
        return right(self, [text.replace("zebra", "horse") for text in texts])

    monkeypatch.setattr(fast_bpe.FastBpeEngine, "encode", wrong)
    store = store_of(tmp_path / "s", ["a zebra"], tokenizer=pretrained(GPT2))
    assert summary(store)["engine"] == "tokenizers"
    assert documents(store) == [with_eos(pretrained(GPT2), "a zebra")]


def test_llama_3_style_splitting_and_nfc_give_transformers_ids(tmp_path):
    backend = copy.deepcopy(pretrained(GPT2).backend_tokenizer)
    pattern = r"(?i:'s|'t|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    store = store_of(tmp_path / "s", TEXTS, tokenizer=tokenizer)
    assert documents(store) == [with_eos(tokenizer, text) for text in TEXTS]


def test_added_tokens_past_16_bits_come_back(tmp_path):
    tokenizer = copy.deepcopy(pretrained(GPT2))
    tokenizer.add_tokens([f"<x{number}>" for number in range(len(tokenizer), 65_540)])
    store = store_of(tmp_path / "s", ["<x65535><x65539>"], tokenizer=tokenizer)
    assert documents(store) == [[65_535, 65_539, 50_256]]
    assert store.info()["fields"][0]["dtype"] == "uint32"


@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_a_huge_document_is_cut_only_where_its_ids_stay_the_same(tmp_path, monkeypatch, name):
    from pydoc_data.topics import topics

    monkeypatch.setattr(encoding, "_CHUNK", 5000)
    text = " ".join(TEXTS) * 10 + "".join(topics.values())[:60_000] + "a" * 12_000 + " end"
    engine = encoding.Encoder(_described(name), True, False).engine
    assert len(list(encoding._chunks(engine, text))) > 10
    texts = ["before", text, "after"]
    store = store_of(tmp_path / "s", texts, tokenizer=pretrained(name), seq_len=512)
    assert documents(store) == [with_eos(pretrained(name), one) for one in texts]


def _described(name):
    from h5store.preprocess.tokenize.tokenizer import describe

    return describe(pretrained(name), name)


def test_each_real_eos_is_a_target_when_it_also_pads(tmp_path):
    store = store_of(tmp_path / "s", ["ab", "abcde"], seq_len=8, packing="none")
    assert store[0]["input_ids"].tolist() == [97, 98, *[256] * 6]
    assert store[0]["loss_mask"].tolist() == [1, 1, 1, 0, 0, 0, 0, 0]
    assert store[1]["loss_mask"].tolist() == [1, 1, 1, 1, 1, 1, 0, 0]


def test_the_saved_tokenizer_loads_and_a_store_lends_it(tmp_path):
    from transformers import AutoTokenizer

    first = store_of(tmp_path / "first", TEXTS, tokenizer=pretrained(BERT))
    saved = AutoTokenizer.from_pretrained(first.info()["tokenizer_dir"])
    assert saved(TEXTS[3]).input_ids == pretrained(BERT)(TEXTS[3]).input_ids
    second = store_of(tmp_path / "second", TEXTS, tokenizer=tmp_path / "first")
    assert len(h5store.open([first, second])) == 2 * len(first)


@pytest.mark.slow
@given(
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=25).filter(
        lambda s: 0 < min(s[:1]) < 4
    ),
    width=st.integers(4, 19),
    packing=st.sampled_from(["concat", "best-fit", "none"]),
    overlong=st.sampled_from(["split", "truncate", "drop"]),
)
def test_every_token_is_kept_or_counted(tmp_path_factory, sizes, width, packing, overlong):
    texts = [chr(65 + number) * size for number, size in enumerate(sizes)]
    options = {"seq_len": width, "packing": packing, "overlong": overlong}
    store = store_of(tmp_path_factory.mktemp("p") / "s", texts, **options)

    whole = [[*text.encode(), 256] for text in texts if text]
    if overlong == "split" and packing != "concat":
        wanted = [ids[at : at + width] for ids in whole for at in range(0, len(ids), width)]
    elif overlong == "truncate":
        wanted = [ids[:width] for ids in whole]
    else:
        wanted = [ids for ids in whole if overlong == "split" or len(ids) <= width]
    order = sorted if packing == "best-fit" else list
    assert order(documents(store)) == order(wanted)

    counts = summary(store)
    assert counts["tokens"] == counts["target_tokens"] == sum(map(len, wanted))
    assert counts["tokens_in"] == sum(map(len, whole))
    assert counts["tokens_in"] == counts["tokens"] + sum(counts["tokens_dropped"].values())
    assert counts["records"] == len(texts) == counts["documents"] + sum(counts["dropped"].values())
    assert counts["padding_tokens"] == len(store) * width - counts["tokens"]
    for row in range(len(store)):
        sample, lines = store[row], [line for _, line in store.origin(row)]
        assert len(lines) == 1 + sample["doc_start"][1:].sum()
        firsts = [0, *(np.flatnonzero(sample["doc_start"][1:]) + 1)]
        for line, first in zip(lines, sample["input_ids"][firsts], strict=True):
            assert first in (64 + line, 256)


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_documents_stay_whole_across_blocks_and_tasks(tmp_path, monkeypatch, packing):
    monkeypatch.setattr("h5store.preprocess.documents.from_records._BLOCK_CHARACTERS", 30_000)
    monkeypatch.setattr("h5store.preprocess.documents.sinks._WINDOW_TOKENS", 300_000)
    sizes = np.random.default_rng(0).lognormal(4.5, 1, 15_000).astype(int).clip(max=1000)
    texts = [f"{line}:" + "x" * size for line, size in enumerate(sizes, 1)]
    store = store_of(tmp_path / "s", texts, seq_len=1024, packing=packing)
    assert store.info()["shards"] > 1
    assert sorted(documents(store)) == sorted([*text.encode(), 256] for text in texts)
    assert summary(store)["padding_tokens"] < 0.01 * summary(store)["tokens"]
    for row in range(0, len(store), 37):
        sample = store[row]
        text = store.decode(sample["input_ids"][: sample["length"]])
        inner = [int(part.partition(":")[0]) for part in text.split("<eos>")[1:-1]]
        assert [line for _, line in store.origin(row)][1 : len(inner) + 1] == inner


def test_best_fit_takes_the_longest_first_and_the_fullest_row():
    order, counts = best_fit(np.array([3, 8, 6, 4, 2, 7]), 10)
    assert (order.tolist(), counts.tolist()) == ([0, 5, 1, 4, 2, 3], [2, 2, 2])


def test_the_summary_names_the_flag_that_helps(tmp_path):
    cut = store_of(tmp_path / "cut", ["x" * 159], **CUT)
    assert summary(cut)["warnings"] == [
        "90% of the tokens were dropped. --overlong split keeps them all."
    ]
    padded = store_of(tmp_path / "padded", ["x", "y"], packing="none")
    assert "--packing best-fit" in summary(padded)["warnings"][0]


def test_splits_hold_each_document_once_whatever_the_order_or_tokenizer(tmp_path):
    texts = [f"document {number % 400}" for number in range(600)]  # some of them twice
    first = store_of(tmp_path / "a", texts, splits="train=0.8,val=0.2")
    second = store_of(
        tmp_path / "b", texts[::-1], splits={"val": 0.2, "train": 0.8}, tokenizer=pretrained(GPT2)
    )

    def held(store):
        return sorted(store.decode(ids[:-1]) for ids in documents(store))

    train, val = held(first["train"]), held(first["val"])
    assert sorted(train + val) == sorted(texts)
    assert not set(train) & set(val)
    assert 55 < len(set(val)) < 105
    assert held(second["val"]) == val
    assert first["val"].path == str(tmp_path / "a" / "val")


def test_a_split_that_gets_nothing_is_an_error(tmp_path):
    with pytest.raises(h5store.DataError, match="No document fell in the split 'val'"):
        store_of(tmp_path / "s", ["one"], splits={"train": 0.999999, "val": 0.000001})
    assert not list((tmp_path / "s").rglob("*.*"))
