"""Each family of tokenizers gives transformers' ids and masks, with either engine."""

import functools
import inspect
import json
import multiprocessing
import pickle
import re
import string
import sys
import textwrap
from pydoc_data.topics import topics

import numpy as np
import pytest
from made import GPT2, SMOLLM, documents, pretrained, store_of, targets
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from h5store.core.samples import TARGET
from h5store.errors import UsageError
from h5store.preprocess.tokenize import encoding, fast_words
from h5store.preprocess.tokenize.encoding import Encoder, Text
from h5store.preprocess.tokenize.tokenizer import copy_of, describe

BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
# Manuals with underlined headings and tables, and source code, as in the benchmarks' text.
MANUALS = [text[at : at + 600] for text in topics.values() for at in range(0, len(text), 2400)]
DOCUMENTS = [*MANUALS, *inspect.getsource(textwrap).split("\n\n")]
DOCUMENTS += [f"Title\n{sign * size}\n" for sign in "-=.*~" for size in (3, 7, 11, 18, 37)]
PIECES = [*" \n\t\r\v\f\x00\x1f\x85\xa0\u3000\u2028\u200b\u200d\u2581", "  ", "\r\n", "\n\n"]
PIECES += [*"\u0301\u0308\ufe0f\uff9e\u0e33\u0600\U0001f3fb\xb4ſÉΣ½ﬁ東한👩'.-", "word", "The", "12"]
PIECES += ["<s>", "</s>", "[SEP]", "<mask>", "<|endoftext|>", "<|im_end|>", "User:", "'s"]
PIECES += [
    *"\x7f\u061d\u0890\u0d4e\xaa{<",
    "<unk>",
    "[UNK]",
    "[sep]",
    "THE",
    "E\u0301a",
    "＜/s＞",
    "---",
]
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+"
OTHERS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"


@functools.cache
def byte_fallback_vocabulary():
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=reserved, show_progress=False)
    backend.train_from_iterator(MANUALS, trainer)
    model = json.loads(backend.to_str())["model"]
    vocabulary = model["vocab"] | {"▁▁": len(model["vocab"])}
    return {"vocab": vocabulary, "merges": [*map(tuple, model["merges"]), ("▁", "▁")]}


def like_llama_3():
    backend = Tokenizer.from_str(pretrained(GPT2).backend_tokenizer.to_str())
    backend.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(f"{CONTRACTIONS}|{WORDS}|{OTHERS}"), "isolated")
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, bytes_])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def with_tokens(name, *tokens):
    tokenizer = copy_of(pretrained(name))
    tokenizer.add_tokens(list(tokens))
    return tokenizer


def bert_with_accents():
    tokenizer = copy_of(pretrained(BERT))
    tokenizer.backend_tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=False)
    return tokenizer


def t5_with_misread_scores():
    """As transformers 4 loads it. Sums of such scores are rounded."""
    backend = Tokenizer.from_str(pretrained(T5).backend_tokenizer.to_str())
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


FAMILIES = {
    "smollm": (lambda: pretrained(SMOLLM), "FastBpeEngine"),
    "llama 3": (like_llama_3, "FastBpeEngine"),
    "llama 2": (lambda: LlamaTokenizer(**byte_fallback_vocabulary()), "FastBpeEngine"),
    "legacy": (lambda: LlamaTokenizer(**byte_fallback_vocabulary(), legacy=True), "FastBpeEngine"),
    "gemma": (lambda: GemmaTokenizer(**byte_fallback_vocabulary()), "FastBpeEngine"),
    "bert": (lambda: pretrained(BERT), "FastWordsEngine"),
    "bert with words": (lambda: with_tokens(BERT, "Word-12", "éa", "The"), "FastWordsEngine"),
    "bert with accents": (bert_with_accents, "FastWordsEngine"),
    "t5": (lambda: pretrained(T5), "FastWordsEngine"),
    "t5 from its file": (t5_with_misread_scores, "FastWordsEngine"),
}


def ids_by(encoder, texts):
    tokens = encoder.engine.encode(texts)
    return [ids.tolist() for ids in np.split(tokens.ids, tokens.starts[1:])]


def expected_ids(tokenizer, texts):
    return tokenizer(texts, add_special_tokens=False, verbose=False).input_ids


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    make, engine = FAMILIES[request.param]
    tokenizer = make()
    described = describe(tokenizer, request.param)
    fast, slow = Encoder(described, True, False), Encoder(described, False, False)
    assert type(fast.engine).__name__ == engine
    return tokenizer, fast, slow


def test_ids_of_real_documents_equal_transformers(family):
    tokenizer, fast, slow = family
    assert len(DOCUMENTS) > 300
    assert ids_by(fast, DOCUMENTS) == ids_by(slow, DOCUMENTS) == expected_ids(tokenizer, DOCUMENTS)


def test_ids_of_awkward_text_equal_transformers(family):
    tokenizer, fast, _ = family
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(np.array(PIECES, object), size % 9)) for size in range(1500)]
    texts += ["it'ſok", "IT'ſ", "-------"]
    assert ids_by(fast, texts) == expected_ids(tokenizer, texts)


def test_both_engines_find_the_same_targets(family):
    _, fast, slow = family
    random = np.random.default_rng(0)
    awkward = ["".join(random.choice(np.array(PIECES, object), 6)) for _ in range(200)]
    texts = []
    for text in [*MANUALS[:20], *awkward]:
        for whole in (text, "<s>" + text):
            edges = np.sort(random.choice(len(whole) + 1, 4, replace=False)).tolist()
            texts.append(Text(whole, [(edges[0], edges[1]), (edges[2], edges[3])], rendered=True))
    by_fast, by_slow = fast.encode(texts), slow.encode(texts)
    assert (by_fast.tokens.flags == TARGET).any()
    assert by_fast.tokens.flags.tolist() == by_slow.tokens.flags.tolist()


@pytest.mark.parametrize("fast", [True, False])
def test_ties_between_unigram_scores_fall_as_in_transformers(tmp_path, fast):
    store = store_of(tmp_path / "s", ["-------"], tokenizer=pretrained(T5), fast_tokenizer=fast)
    assert documents(store) == [pretrained(T5)("-------")["input_ids"]]
    assert documents(store) == [[3, 18, 14817, 14817, 1]]


def test_a_unigram_tokenizer_keeps_its_scores_when_copied_or_sent_to_a_worker():
    tokenizer = copy_of(pretrained(T5))
    tokenizer.split_special_tokens = True  # so that workers get transformers' own object
    sent = pickle.loads(pickle.dumps(describe(tokenizer, T5)))
    assert sent.whole is not None
    ids = ids_by(Encoder(sent, True, False), ["-------"])
    assert ids == [pretrained(T5)("-------")["input_ids"][:-1]]
    assert ids == [[3, 18, 14817, 14817]]


@pytest.mark.parametrize(
    ("added", "special", "ending"),
    [
        ("\n\n", "\nUser:", "Hi.\n\nUser: yo"),
        ("<tool>ok", "<tool>", "<tool>ok"),
        ("ab<", "<end>", "ab<end>"),
        ("\n\n", AddedToken("<hole>", lstrip=True, special=True), "a\n\n<hole>"),
    ],
)
def test_added_tokens_that_overlap_give_transformers_ids(added, special, ending):
    tokenizer = LlamaTokenizer(**byte_fallback_vocabulary())
    tokenizer.add_tokens([added])
    tokenizer.add_tokens([special], special_tokens=True)
    texts = ["word " * 500 + ending]
    encoder = Encoder(describe(tokenizer, "overlapping"), True, False)
    assert ids_by(encoder, texts) == expected_ids(tokenizer, texts)


@pytest.mark.parametrize("name", [BERT, T5])
def test_any_characters_give_transformers_ids_wherever_the_text_is_cut(monkeypatch, name):
    pattern = fast_words._STRETCH.pattern.replace(str(fast_words._USUAL), "6")
    monkeypatch.setattr(fast_words, "_STRETCH", re.compile(pattern, re.DOTALL))
    monkeypatch.setattr(fast_words, "_USUAL", 6)
    tokenizer, random = pretrained(name), np.random.default_rng(0)
    words = [word.replace("##", "").replace("▁", " ") for word in sorted(tokenizer.get_vocab())]
    characters = list(map(chr, [*range(0x3400), *range(0xF900, 0x12000)]))
    pools = PIECES, [" ", "\n"], words, characters
    texts = [
        "".join(pools[pool][number % len(pools[pool])] for pool, number in choices)
        for choices in random.integers(0, [len(pools), 1 << 30], (3000, 8, 2)).tolist()
    ]
    encoder = Encoder(describe(tokenizer, name), True, False)
    assert ids_by(encoder, texts) == expected_ids(tokenizer, texts)


def test_runs_of_a_sign_and_long_words_give_transformers_ids(family):
    tokenizer, fast, _ = family
    runs = [sign * size for sign in string.punctuation for size in range(2, 24)]
    texts = [*runs, *("{" + run for run in runs), "é東a," * 12_000, "abcdef." * 10_001]
    assert ids_by(fast, texts) == expected_ids(tokenizer, texts)


@pytest.mark.parametrize(("name", "token"), [(T5, "word"), (BERT, "New York")])
def test_an_added_token_that_tokie_would_miss_gives_transformers_ids(name, token):
    tokenizer, texts = (
        with_tokens(name, token),
        ["a" * 3995 + f" {token}s", f"s{token[0]}\x01{token[1:]}"],
    )
    encoder = Encoder(describe(tokenizer, name), True, False)
    assert ids_by(encoder, texts) == expected_ids(tokenizer, texts)


def test_tokie_is_loaded_anew_so_that_its_cache_stays_small(monkeypatch):
    monkeypatch.setattr(fast_words, "_RENEWAL", 100)
    encoder = Encoder(describe(pretrained(T5), T5), True, False)
    for text in MANUALS[:3]:
        before = encoder.engine._fast
        assert ids_by(encoder, [text]) == expected_ids(pretrained(T5), [text])
        assert encoder.engine._fast is not before


@pytest.mark.parametrize("name", [BERT, T5])
def test_tokie_works_after_a_fork(name):
    encoder = Encoder(describe(pretrained(name), name), True, False)
    texts = ["Plain words. " * 10_000] * 3
    ids = ids_by(encoder, texts)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(ids_by(encoder, texts) != ids), daemon=True
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0


@pytest.mark.parametrize(("name", "library"), [(BERT, "tokie"), (GPT2, "fastokens")])
def test_a_machine_without_the_fast_library_gives_the_same_ids(monkeypatch, name, library):
    monkeypatch.setattr(encoding, "_built", {})
    monkeypatch.setitem(sys.modules, library, None)
    encoder = Encoder(describe(pretrained(name), name), True, False)
    assert encoder.engine.name == "tokenizers"
    assert ids_by(encoder, MANUALS[:3]) == expected_ids(pretrained(name), MANUALS[:3])


def test_eos_token_ends_texts_and_chats_and_is_saved(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = LlamaTokenizer(**byte_fallback_vocabulary())
    tokenizer.add_tokens(["<stop>"], special_tokens=True)
    stop = tokenizer.convert_tokens_to_ids("<stop>")
    options = {"tokenizer": tokenizer, "eos_token": "<stop>", "seq_len": 32}
    store = store_of(tmp_path / "text", ["the"], **options)
    assert documents(store) == [[*tokenizer("the").input_ids, stop]]
    [saved] = (tmp_path / "text").glob("tokenizer-*")
    assert AutoTokenizer.from_pretrained(saved).eos_token_id == stop
    assert tokenizer.eos_token == "</s>"

    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "the"}]
    chat = store_of(tmp_path / "chat", [{"messages": turns}], chat_template="plain", **options)
    assert [text.strip() for text in targets(chat, 0)] == ["the<stop>"]
    with pytest.raises(UsageError, match=r"<halt> is none of .* <stop>"):
        store_of(tmp_path / "bad", ["the"], **options | {"eos_token": "<halt>"})
