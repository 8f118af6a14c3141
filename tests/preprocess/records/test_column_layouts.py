"""Other tools' layouts of columns, each with the text and the targets that it must give."""

import json

import pytest
from made import documents, pretrained, store_of, summary, targets

import h5store


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def text_of(store, row=0, prefix=""):
    sample = store[row]
    return store.decode(sample[f"{prefix}input_ids"][: sample[f"{prefix}length"]])


def gemini(role, text):
    return {"role": role, "parts": [{"text": text}]}


def candidate(text, label):
    return {"content": [{"text": text}], "preferenceLabel": label}


Q, YES, NO = user("Q?"), reply("Yes"), reply("No")
SCHEMA = {"name": "sky", "description": "Weather.", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": SCHEMA}
RAG = (
    "{% for d in documents or [] %}Doc: {{ d.text }}\n{% endfor %}"
    "{% if mood %}Mood: {{ mood }}\n{% endif %}{% if enable_thinking %}Think.\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

PAIRS = {
    "a rejected response": {"messages": [Q, YES], "rejected_response": "No"},
    "rejected messages": {"messages": [Q, YES], "rejected_messages": [Q, NO]},
    "a rejected side with no prompt": {"chosen": [Q, YES], "rejected": [NO]},
    "a chosen side with no prompt": {"chosen": "Yes", "rejected": [Q, NO]},
    "sides named as messages": {"chosen_messages": [Q, YES], "rejected_messages": [Q, NO]},
    "sides within objects": {"chosen": {"messages": [Q, YES]}, "rejected": {"messages": [Q, NO]}},
    "objects as JSON text": {
        "chosen": json.dumps({"messages": [Q, YES]}),
        "rejected": json.dumps({"messages": [Q, NO]}),
    },
    "turns as the context": {"context": [Q], "chosen": [YES], "rejected": [NO]},
    "turns as the input": {"input": json.dumps([Q]), "chosen": "Yes", "rejected": "No"},
    "OpenAI": {
        "input": {"messages": [Q], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [YES],
        "non_preferred_output": [NO],
    },
    "Gemini": {
        "contents": [gemini("user", "Q?")],
        "completions": [
            {"score": 0, "completion": gemini("model", "No")},
            {"score": 1, "completion": gemini("model", "Yes")},
        ],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "messages": [
            {"role": "user", "content": [{"text": "Q?"}]},
            {
                "role": "assistant",
                "candidates": [candidate("Yes", "preferred"), candidate("No", "non-preferred")],
            },
        ],
    },
}
PLAIN_PAIRS = {
    "Axolotl": {"instruction": "Q?", "chosen_response": "Yes", "rejected_response": "No"},
    "ms-swift": {"query": "Q?", "response": "Yes", "rejected_response": "No"},
    "transcripts": {
        "chosen": "\n\nHuman: Q?\n\nAssistant: Yes",
        "rejected": "\n\nHuman: Q?\n\nAssistant: No",
    },
    "a transcript as the prompt": {
        "prompt": "\n\nHuman: Q?\n\nAssistant:",
        "chosen": " Yes",
        "rejected": " No",
    },
    "lines": {"chosen": "User: Q?\nAssistant: Yes", "rejected": "User: Q?\nAssistant: No"},
}


@pytest.mark.parametrize("name", PAIRS | PLAIN_PAIRS)
def test_both_sides_of_a_pair_have_the_prompt(tmp_path, name):
    task = "chat" if name in PLAIN_PAIRS else None
    store = store_of(tmp_path / "s", [(PAIRS | PLAIN_PAIRS)[name]], seq_len=64, task=task)
    for prefix, said in [("chosen_", "Yes"), ("rejected_", "No")]:
        assert text_of(store, 0, prefix) == f"User: Q?\nAssistant: {said}<eos>\n"
        assert targets(store, 0, prefix) == [f" {said}<eos>"]


@pytest.mark.parametrize(("name", "column"), [("Gemini", "completions"), ("Bedrock", "messages")])
def test_a_pair_that_lacks_its_replies_is_a_bad_record(tmp_path, name, column):
    records = [PAIRS[name], PAIRS[name] | {column: None}]
    store = store_of(tmp_path / "s", records, seq_len=64, on_error="skip")
    assert (len(store), summary(store)["dropped"]) == (1, {"null value": 1})


def test_a_lone_rejected_reply_stands_in_for_the_last_one(tmp_path):
    record = {"messages": [user("1"), reply("a"), Q, YES], "rejected_response": "No"}
    store = store_of(tmp_path / "s", [record], seq_len=96)
    assert text_of(store, 0, "rejected_") == (
        "User: 1\nAssistant: a<eos>\nUser: Q?\nAssistant: No<eos>\n"
    )
    assert targets(store, 0, "rejected_") == [" No<eos>"]


def test_tools_beside_a_wrapped_prompt_reach_both_sides(tmp_path):
    record = PAIRS["OpenAI"] | {"input": {"messages": [Q], "tools": [TOOL], "seed": 1}}
    store = store_of(tmp_path / "s", [record], seq_len=256)
    assert all("Weather." in text_of(store, 0, side) for side in ("chosen_", "rejected_"))
    assert "not used: input.seed" in summary(store)["recognised"]


@pytest.mark.parametrize(
    "record",
    [
        {"systemInstruction": gemini("system", "Hm.")}
        | {"contents": [gemini("user", "Q?"), gemini("model", "Yes")]},
        {"system": [{"text": "Hm."}], "messages": [Q, YES], "schemaVersion": "1"},
        {"instructions": "Hm.", "input": [Q, YES]},
        {"system_message": "Hm.", "messages": [Q], "response": "Yes"},
        {"custom_id": "1", "body": {"model": "m", "system": "Hm.", "messages": [Q, YES]}},
    ],
)
def test_conversations_of_the_hosted_apis(tmp_path, record):
    store = store_of(tmp_path / "s", [record], seq_len=64)
    assert text_of(store) == "System: Hm.\nUser: Q?\nAssistant: Yes<eos>\n"
    assert targets(store, 0) == [" Yes<eos>"]


@pytest.mark.parametrize(
    "more", [{"functions": [SCHEMA]}, {"toolConfig": {"tools": [{"toolSpec": SCHEMA}]}}]
)
def test_functions_are_tools(tmp_path, more):
    stores = [
        store_of(tmp_path / str(number), [{"messages": [Q, YES]} | columns], seq_len=256)
        for number, columns in enumerate([more, {"tools": [TOOL]}])
    ]
    assert "Weather." in text_of(stores[0]) and documents(stores[0]) == documents(stores[1])


@pytest.mark.parametrize(
    ("columns", "arguments"),
    [
        ({"documents": [{"text": "It rained."}]}, {"documents": [{"text": "It rained."}]}),
        ({"chat_template_kwargs": {"mood": "calm"}}, {"mood": "calm"}),
        ({"chat_template_kwargs": '{"mood": "calm"}'}, {"mood": "calm"}),
        ({"enable_thinking": True}, {"enable_thinking": True}),
    ],
)
def test_documents_and_variables_reach_the_template(tmp_path, columns, arguments):
    tokenizer = pretrained("openai-community/gpt2")
    records = [{"messages": [Q, YES]}] * 70 + [{"messages": [Q, YES]} | columns]
    store = store_of(tmp_path / "s", records, tokenizer=tokenizer, chat_template=RAG, seq_len=32)
    wanted = tokenizer.apply_chat_template([Q, YES], chat_template=RAG, **arguments).input_ids
    assert documents(store)[70] == wanted != documents(store)[0]


@pytest.mark.parametrize("mask", [[0, 0, 0, 1], [False, True], "[0, 1]"])
def test_a_mask_beside_a_conversation_picks_its_replies(tmp_path, mask):
    record = {"messages": [Q, NO, user("Again."), YES], "loss_mask": mask}
    assert targets(store_of(tmp_path / "s", [record], seq_len=96), 0) == [" Yes<eos>"]


ALPACA = "### Instruction:\nSay yes.\n\n### Response:\n"


@pytest.mark.parametrize(
    ("record", "settings", "prompt"),
    [
        ({"prompt": ALPACA, "answer": "Yes"}, {}, ALPACA),
        ({"question": "[INST] Hi [/INST]", "answer": "Yes"}, {}, "[INST] Hi [/INST]"),
        ({"instruction": "### Instruction:\nSay yes.", "output": "Yes"}, {}, ALPACA),
        (
            {"instruction": "Wet?", "input": "Today", "context": "It rained.", "output": "Yes"},
            {},
            "### Instruction:\nWet?\n\n### Input:\nIt rained.\n\nToday\n\n### Response:\n",
        ),
        (
            {"instruction": "Wet?", "input": "", "context": "It rained.", "output": "Yes"},
            {},
            "### Instruction:\nWet?\n\n### Input:\nIt rained.\n\n### Response:\n",
        ),
        (
            {"prompt": "Wet? ", "context": "It rained.", "completion": "Yes"},
            {},
            "It rained.\n\nWet? ",
        ),
        ({"prompt": "It rained. Wet? ", "context": "It rained.", "completion": "Yes"}, {}, None),
        (
            {"question": "Wet?", "context": "It rained.", "answers": {"text": ["Yes"], "at": [0]}},
            {"completion_column": "answers.text.0"},
            "### Instruction:\nWet?\n\n### Input:\nIt rained.\n\n### Response:\n",
        ),
        (
            {"instruction": "Even?", "instances": [{"input": "2", "output": "Yes"}]},
            {"completion_column": "instances.0.output"},
            "### Instruction:\nEven?\n\n### Input:\n2\n\n### Response:\n",
        ),
        (
            {"turns": '["Hi ", "No", "Yes"]'},
            {"prompt_column": "turns.0", "completion_column": "turns.-1"},
            "Hi ",
        ),
        ({"input_text": "Hi ", "output_text": "Yes"}, {}, "Hi "),
    ],
)
def test_a_prompt_holds_all_that_it_is_given_once(tmp_path, record, settings, prompt):
    store = store_of(tmp_path / "s", [record], seq_len=128, **settings)
    assert text_of(store) == f"{prompt or record['prompt']}Yes<eos>"
    assert targets(store, 0) == ["Yes<eos>"]


def test_segments_are_joined_as_they_are(tmp_path):
    said = [("Hi ", False), ("Yo", True), (" and ", False), ("bye", True)]
    record = {"segments": [{"text": text, "label": label} for text, label in said]}
    store = store_of(tmp_path / "s", [record] * 2)
    assert (text_of(store), targets(store, 0)) == ("Hi Yo and bye", ["Yo", "bye"])


@pytest.mark.parametrize(
    "columns",
    [{"Label": 1, "labels": [-100, 66, 67]}, {"label": 1, "completion_mask": [0, 1, 1]}],
)
def test_a_class_does_not_hide_the_labels_of_tokens(tmp_path, columns):
    assert targets(store_of(tmp_path / "s", [{"input_ids": [65, 66, 67]} | columns]), 0) == ["BC"]


@pytest.mark.parametrize(
    "columns",
    [
        {"seq_lengths": [2, 3]},
        {"position_ids": [0, 1, 0, 1, 2], "seq_lens": [2, 3]},
        {"position_ids": [2, 3, 2, 3, 4]},
        {"cu_seqlens": [0, 2, 5]},
        {"attention_mask": [1, 1, 2, 2, 2]},
        {"document_ids": [7, 7, 8, 8, 8]},
        {"input_ids": [0, 1, 2, 3, 4, 5], "attention_mask": [0, *[1] * 5], "seq_lens": [3, 3]},
    ],
)
def test_packed_records_keep_their_boundaries(tmp_path, columns):
    store = store_of(tmp_path / "s", [{"input_ids": [1, 2, 3, 4, 5]} | columns])
    assert documents(store) == [[1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"input_ids": [1, 2, 3], "seq_lengths": [1, 1]}, {}, "cover 2 tokens, and it has 3"),
        (
            {"input_ids": [1, 2, 3], "seq_lengths": [1, 2], "position_ids": [0, 1, 0]},
            {},
            "at different places",
        ),
        ({"chosen": "Sky is blue", "rejected": "Sky is red"}, {"task": "chat"}, "no prompt"),
        ({"prompt": ALPACA, "completion": "a"}, {"task": "chat"}, "would wrap it again"),
        ({"chosen": str([Q, YES]), "rejected": str([Q, NO])}, {}, "as Python prints them"),
        ({"messages": [Q, YES], "loss_mask": [0, 0.5]}, {}, "must be true, false, 1 or 0"),
    ],
)
def test_records_that_contradict_themselves_are_refused(tmp_path, record, settings, message):
    with pytest.raises(h5store.DataError, match=f"line 1: .*{message}"):
        store_of(tmp_path / "s", [record], seq_len=64, **settings)
