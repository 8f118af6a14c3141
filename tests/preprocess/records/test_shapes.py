import copy
import json

import datasets
import numpy as np
import pytest
from made import GPT2, SMOLLM, documents, pretrained, store_of, summary, targets, trl_templates
from transformers import ByT5Tokenizer

import h5store
from h5store.preprocess import prepare

BERT, ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
T5 = "google-t5/t5-small"


def ids(store, row=0, prefix=""):
    return store[row][f"{prefix}input_ids"][: store[row][f"{prefix}length"]].tolist()


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("name", [GPT2, ROBERTA, T5])
def test_the_loss_is_on_the_completion_and_its_eos(tmp_path, name):
    tokenizer = pretrained(name)
    pairs = [
        (f"Café question{end}", f"{start}répondre now")
        for end in (" ", ".", "\n", "")
        for start in ("", "\n", " ", "s ")
    ]
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    store = store_of(tmp_path / "s", records, tokenizer=tokenizer, seq_len=32)
    straddling = 0
    backend = copy.copy(tokenizer.backend_tokenizer)
    backend.post_processor = None  # it would trim the offsets
    for row, (prompt, completion) in enumerate(pairs):
        offsets = backend.encode(prompt + completion).offsets
        wanted = [0] * (name == ROBERTA) + [int(stop > len(prompt)) for _, stop in offsets] + [1]
        whole = tokenizer(prompt + completion).input_ids
        assert ids(store, row) == whole + [tokenizer.eos_token_id] * (name == GPT2)
        assert store[row]["loss_mask"][: len(wanted)].tolist() == wanted
        straddling += any(start < len(prompt) < stop for start, stop in offsets)
    assert straddling


def test_masks_need_no_offsets_from_the_tokenizer(tmp_path):
    record = {"prompt": "où? ", "completion": "ici"}
    store = store_of(tmp_path / "s", [record], tokenizer=ByT5Tokenizer())
    assert targets(store, 0) == ["ici</s>"]


def test_instructions_go_under_headings(tmp_path):
    records = [
        {"instruction": "Add.", "input": "1 and 2", "output": 3},
        {" Instruction": "Hi.", "output": "Yo.", "system": "Be brief.", "history": [["A?", "B."]]},
    ]
    store = store_of(tmp_path / "s", records, seq_len=128)
    assert store.decode(ids(store)) == (
        "### Instruction:\nAdd.\n\n### Input:\n1 and 2\n\n### Response:\n3<eos>"
    )
    assert store.decode(ids(store, 1)) == (
        "Be brief.\n\n### Instruction:\nA?\n\n### Response:\nB.\n\n"
        "### Instruction:\nHi.\n\n### Response:\nYo.<eos>"
    )
    assert [targets(store, row) for row in (0, 1)] == [["3<eos>"], ["Yo.<eos>"]]


def test_instructions_can_be_rendered_as_chats(tmp_path):
    tokenizer, record = pretrained(SMOLLM), {"instruction": "Add.", "input": "1, 2", "output": "3"}
    store = store_of(tmp_path / "s", [record], tokenizer=tokenizer, seq_len=64, task="chat")
    assert ids(store) == tokenizer.apply_chat_template([user("Add.\n\n1, 2"), reply("3")]).input_ids
    assert targets(store, 0) == ["3<|im_end|>"]


def test_records_with_no_target_left_are_counted_and_listed(tmp_path):
    records = [
        {"prompt": "p" * 200, "completion": "lost"},
        {"prompt": "p" * 60, "completion": "cut short"},
        {"prompt": "p", "completion": "whole"},
        {"prompt": "p", "completion": ""},
    ]
    store = store_of(tmp_path / "cut", records, seq_len=64, overlong="truncate")
    assert [targets(store, row) for row in (0, 1)] == [["cut "], ["whole<eos>"]]
    listed = [(one["file"], one["line"], one["reason"]) for one in store.rejected()]
    source = str(tmp_path / "cut.jsonl")
    assert listed == [(source, 1, "no target"), (source, 4, "empty completion")]
    assert summary(store)["tokens_dropped"] == {"cut off": 6, "no target": 205}
    assert "1 answers were cut short" in " ".join(summary(store)["warnings"])

    dropped = store_of(tmp_path / "dropped", records, seq_len=64, overlong="drop")
    assert documents(dropped) == [[*b"pwhole", 256]]
    assert summary(dropped)["dropped"] == {"empty completion": 1, "longer than a row": 2}


def test_a_run_that_keeps_nothing_fails_and_can_be_tried_again(tmp_path):
    records = [{"prompt": "p" * 200, "completion": "lost"}]
    with pytest.raises(h5store.DataError, match=r"s\.jsonl, line 1: .*--seq-len is 64"):
        store_of(tmp_path / "s", records, seq_len=64, overlong="drop")
    assert len(store_of(tmp_path / "s", records, seq_len=256)) == 1


@pytest.mark.parametrize("option", [{"packing": "concat"}, {"overlong": "split"}])
def test_supervised_records_are_never_cut_into_fragments(tmp_path, option):
    with pytest.raises(h5store.UsageError, match="fragments"):
        store_of(tmp_path / "s", [{"prompt": "p", "completion": "c"}], **option)


@pytest.mark.parametrize("fast", [True, False])
def test_chat_ids_equal_the_templates_and_only_replies_are_targets(tmp_path, fast):
    tokenizer = pretrained(SMOLLM)
    chats = [
        [user("Say 東京."), reply("東京."), user("Again"), reply("assistant")],
        [{"role": "system", "content": "Be brief."}, user("lost \x04 byte"), reply("ok")],
        [user("Hi"), reply("\nHello")],
    ]
    records = [{"messages": chat} for chat in chats]
    store = store_of(tmp_path / "s", records, tokenizer=tokenizer, seq_len=64, fast_tokenizer=fast)
    assert documents(store) == [tokenizer.apply_chat_template(c).input_ids for c in chats]
    assert targets(store, 0) == ["東京.<|im_end|>", "assistant<|im_end|>"]
    assert targets(store, 1) == ["ok<|im_end|>"]
    assert targets(store, 2)[0].lstrip("\n") == "Hello<|im_end|>"


@pytest.mark.parametrize("name", [GPT2, ROBERTA])  # the second adds BOS itself
@pytest.mark.parametrize("bos", ["", "{{ bos_token }}"])
def test_bos_is_never_doubled(tmp_path, name, bos):
    template = (
        bos + "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    )
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    (file := tmp_path / "template.jinja").write_text(template)
    tokenizer, chat = pretrained(name), [user("Hi"), reply("Hello there")]
    store = store_of(tmp_path / "s", [{"messages": chat}], tokenizer=tokenizer, chat_template=file)
    assert ids(store) == tokenizer.apply_chat_template(chat, chat_template=template).input_ids
    assert [text.strip() for text in targets(store, 0)] == [f"Hello there{tokenizer.eos_token}"]
    assert tokenizer.chat_template is None
    saved = f"{store.info()['tokenizer_dir']}/chat_template.jinja"
    assert open(saved).read() == template  # noqa: SIM115


def test_a_tokenizer_without_a_template_is_an_error(tmp_path):
    with pytest.raises(h5store.UsageError, match="--chat-template plain"):
        store_of(
            tmp_path / "s", [{"messages": [user("a"), reply("b")]}], tokenizer=pretrained(GPT2)
        )


def test_earlier_reasoning_that_a_template_drops_is_kept_per_turn(tmp_path):
    template = str(trl_templates() / "qwen3.jinja")
    chat = [
        turn
        for n in "123"
        for turn in (user(f"q{n}"), reply(f"a{n}") | {"reasoning_content": f"why{n}"})
    ]
    options = {"tokenizer": pretrained(SMOLLM), "chat_template": template, "seq_len": 96}
    whole = store_of(tmp_path / "whole", [{"messages": chat}], **options)
    assert "why1" not in whole.decode(ids(whole))
    turns = store_of(tmp_path / "turns", [{"messages": chat}], per_turn=True, **options)
    assert [targets(turns, row) for row in range(3)] == [
        [f"<think>\nwhy{n}\n</think>\n\na{n}<|im_end|>"] for n in "123"
    ]
    assert turns.origin(2) == [(str(tmp_path / "turns.jsonl"), 1)]


def test_unlike_rows_render_as_written_in_any_order_and_from_parquet(tmp_path):
    def tool(name, argument):
        parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    records = [{"messages": [user(f"q{n}"), reply("a")], "tools": None} for n in range(70)]
    records += [
        {"messages": [user("q"), reply("a")], "tools": [tool(name, argument)]}
        for name, argument in [("f", "city"), ("g", "year")]
    ]
    forward = store_of(tmp_path / "forward", records, seq_len=256)
    backward = store_of(tmp_path / "backward", records[::-1], seq_len=256)
    assert documents(forward) == documents(backward)[::-1]
    assert "year" not in forward.decode(ids(forward, 70)) and "city" in forward.decode(
        ids(forward, 70)
    )

    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "chats.parquet")
    with pytest.warns(UserWarning, match="padding"):
        table = prepare(tmp_path / "chats.parquet", tmp_path / "p", tokenizer="bytes", seq_len=256)
    assert documents(table) == documents(forward)


PAIRS = [
    {"prompt": [user("Q?")], "chosen": [reply("Yes")], "rejected": [reply("No")]},
    {"prompt": "Q?", "chosen": [user("Q?"), reply("Yes")], "rejected": [user("Q?"), reply("No")]},
    {"chosen": [user("Q?"), reply("Yes")], "rejected": [user("Q?"), reply("No")]},
    {
        "conversations": [{"from": "human", "value": "Q?"}],
        "chosen": {"from": "gpt", "value": "Yes"},
        "rejected": {"from": "gpt", "value": "No"},
    },
    {"messages": [user("Q?")], "chosen": "Yes", "rejected": "No"},
]


@pytest.mark.parametrize("record", PAIRS)
def test_preference_chats_in_every_layout(tmp_path, record):
    store = store_of(tmp_path / "s", [record], seq_len=64)
    assert store.decode(ids(store, 0, "chosen_")) == "User: Q?\nAssistant: Yes<eos>\n"
    assert targets(store, 0, "chosen_") == [" Yes<eos>"]
    assert targets(store, 0, "rejected_") == [" No<eos>"]


def test_replies_that_both_sides_share_are_no_targets(tmp_path):
    shared = [user("1"), reply("same"), user("2")]
    record = {"chosen": [*shared, reply("Yes")], "rejected": [*shared, reply("No")]}
    assert targets(store_of(tmp_path / "s", [record], seq_len=96), 0, "chosen_") == [" Yes<eos>"]


def test_plain_preference_pairs(tmp_path):
    records = [
        {"prompt": "Sky: ", "chosen": "blue", "rejected": "brown"},
        {"prompt": "", "chosen": "Sky is blue", "rejected": "Sky is brown"},
        {"prompt": "Sky: ", "chosen": "blue", "rejected": "much too long for a row"},
    ]
    store = store_of(tmp_path / "s", records, overlong="drop")
    assert [targets(store, row, "chosen_") for row in (0, 1)] == [["blue<eos>"], [" blue<eos>"]]
    assert summary(store)["tokens_dropped"] == {"longer than a row": 10 + 29}


def labels(store):
    return [int(store[row]["label"]) for row in range(len(store))]


@pytest.mark.parametrize(
    ("given", "names", "numbers"),
    [
        (["pos", "neg", "pos"], ["neg", "pos"], [1, 0, 1]),
        ([2, 0, 2.0], ["0", "1", "2"], [2, 0, 2]),
        (["10", "2"], [str(n) for n in range(11)], [10, 2]),
        ([1, -1], ["-1", "1"], [1, 0]),
        ([True, False], ["False", "True"], [1, 0]),
    ],
)
def test_classes_are_found_in_the_data(tmp_path, given, names, numbers):
    store = store_of(tmp_path / "s", [{"text": "a", "label": label} for label in given])
    assert (store.info()["class_names"], labels(store)) == (names, numbers)
    assert ids(store) == [97]


@pytest.mark.parametrize("twin", ["Négatif", "négatif.", "ne\u0301gatif", "ｎégatif"])
def test_labels_that_look_alike_are_not_made_two_classes(tmp_path, twin):
    records = [{"text": "a", "label": label} for label in ("négatif", twin)]
    with pytest.raises(h5store.DataError, match=r"look like one class.*--class-names"):
        store_of(tmp_path / "s", records)
    assert labels(store_of(tmp_path / "s", records, class_names=["négatif", twin])) == [0, 1]


def test_class_names_come_from_a_class_label_or_a_flag(tmp_path):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["2", "1"])}
    data = datasets.Dataset.from_dict(
        {"text": ["ab", "cd"], "label": [1, 0]}, datasets.Features(features)
    )
    store = prepare(data, tmp_path / "a", tokenizer="bytes", seq_len=2)
    assert (store.info()["class_names"], labels(store)) == (["2", "1"], [1, 0])
    records = [{"text": "a", "label": label} for label in ("neg", 0, "odd", -1, 0.5)]
    named = store_of(tmp_path / "b", records, class_names="pos,neg", on_error="skip")
    assert labels(named) == [1, 0]
    assert summary(named)["dropped"] == {"bad label": 1, "unknown class": 2}


@pytest.mark.parametrize("name", [BERT, ROBERTA, GPT2])
def test_pairs_of_texts_equal_the_tokenizers_own(tmp_path, name):
    pairs = [("one " * a + "x", "two " * b + "y") for a in (0, 3, 5, 20) for b in (0, 5, 6, 20)]
    records = [{"premise": a, "hypothesis": b, "label": 0} for a, b in pairs]
    store = store_of(
        tmp_path / "s", records, tokenizer=pretrained(name), seq_len=13 + (name == BERT)
    )
    for row, pair in enumerate(pairs):
        wanted = pretrained(name)(*pair, truncation=True, max_length=13 + (name == BERT))
        assert ids(store, row) == wanted.input_ids
        if name == BERT:
            types = store[row]["token_type_ids"][: len(wanted.input_ids)]
            assert types.tolist() == wanted.token_type_ids


def test_seq2seq_equals_the_tokenizers_own(tmp_path):
    tokenizer = pretrained(T5)
    records = [{"translation": {"en": "The cat sleeps.", "de": "Die Katze schläft tief und fest."}}]
    columns = {"prompt_column": "translation.en", "completion_column": "translation.de"}
    store = store_of(
        tmp_path / "s",
        records,
        tokenizer=tokenizer,
        task="seq2seq",
        target_seq_len=5,
        overlong="truncate",
        **columns,
    )
    en, de = records[0]["translation"].values()
    assert ids(store) == tokenizer(en).input_ids
    assert (
        ids(store, 0, "target_")
        == tokenizer(text_target=de, truncation=True, max_length=5).input_ids
    )
    assert summary(store)["target_tokens"] == 5


def test_tokenized_records_pass_through(tmp_path):
    records = [
        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
        {"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0], "labels": [0, 5, 6, 0]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
    ]
    store = store_of(tmp_path / "s", records, seq_len=4)
    assert documents(store) == [[5, 6, 7], [5, 6], [5, 6, 7]]
    masks = [store[row]["loss_mask"].tolist() for row in range(3)]
    assert masks == [[0, 1, 1, 0], [1, 1, 0, 0], [0, 0, 1, 0]]
    arrays = [{"input_ids": np.arange(10, 19)}]
    plain = prepare(arrays, tmp_path / "plain", tokenizer="bytes", seq_len=3)
    assert (len(plain), documents(plain)) == (3, [list(range(10, 19))])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [1, 257]}, "the id 257 is outside"),
        ({"input_ids": [1, -1]}, "the id -1 is outside"),
        ({"input_ids": [1.5]}, "list of integers"),
        ({"input_ids": [[1], [2, 3]]}, "list of integers"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "must not be shifted"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "2 ids, but 1 values"),
    ],
)
def test_bad_ids_are_named(tmp_path, record, cause):
    with pytest.raises(h5store.DataError, match=rf"s\.jsonl, line 2: .*{cause}"):
        store_of(tmp_path / "s", [{"input_ids": [1, 2]}, record])


@pytest.mark.parametrize(
    "name",
    [
        "alpaca_en_demo.json",
        "alpaca_zh_demo.json",
        "dpo_en_demo.json",
        "glaive_toolcall_en_demo.json",
        "reason_tool_use_demo.jsonl",
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_public_files_need_no_flags(tmp_path, shared, name):
    path = shared / "public-data" / name
    text = path.read_text()
    records = json.loads(text) if name.endswith("n") else list(map(json.loads, text.splitlines()))
    store = prepare(path, tmp_path, tokenizer=pretrained(SMOLLM), seq_len=4096)
    assert len(store) == len(records)
    for row, record in enumerate(records):
        if "chosen" in record:
            for side in ("chosen", "rejected"):
                assert targets(store, row, f"{side}_") == [record[side]["value"] + "<|im_end|>"]
        elif "output" in record:
            assert targets(store, row)[0].lstrip() == record["output"].lstrip() + "<|im_end|>"
        else:
            turns = record.get("conversations") or record["messages"]
            own = ("gpt", "function_call", "assistant")
            replies = [turn for turn in turns if turn.get("from", turn.get("role")) in own]
            for turn, found in zip(replies, targets(store, row), strict=True):
                kind = "tool_call" if turn.get("from") == "function_call" else "text"
                parts = turn.get("content") or [{"type": kind, "value": turn["value"]}]
                rest = found.removesuffix("<|im_end|>")
                assert rest != found
                for part in parts:
                    said = part["value"]
                    if part["type"] == "tool_call":
                        call = rest.split("<tool_call>")[1].split("</tool_call>")[0]
                        assert json.loads(call) == json.loads(said)
                        said = f"<tool_call>{call}</tool_call>"
                    assert said.strip() in rest
                    rest = rest.replace(said.strip(), "", 1)
                assert rest.replace("<think>", "").replace("</think>", "").strip() == ""
