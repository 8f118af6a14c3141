"""The hosted APIs' turns, and a record's tools, documents and variables."""

import json

import pytest
from made import SMOLLM, pretrained, store_of, targets

from h5store.errors import DataError, RecordError
from h5store.preprocess.chat import (
    PLAIN_TEMPLATE,
    Extras,
    Template,
    normalize,
    read_extras,
    without_annotations,
)
from h5store.preprocess.chat.extras import normalize_tools
from h5store.preprocess.keys import KeyRules

ARGUMENTS, RESULT = {"city": "Bern"}, {"rain": True}
CALL = {"type": "function", "function": {"name": "sky", "arguments": ARGUMENTS}}
EXPECTED = [
    {"role": "user", "content": "Wet?"},
    {"role": "assistant", "content": "Wait.", "reasoning_content": "Look.", "tool_calls": [CALL]},
    {"role": "tool", "content": json.dumps(RESULT)},
    {"role": "assistant", "content": "Yes."},
]
SAID = {"type": "text", "text": "Wait."}
OPENAI_CALL = {"id": "c", "function": {"name": "sky", "arguments": json.dumps(ARGUMENTS)}}
FORMATS = {
    "gemini": [
        {"parts": [{"text": "Wet?"}]},
        {
            "role": "model",
            "parts": [
                {"text": "Look.", "thought": True},
                {"text": "Wait.", "functionCall": None},
                {"functionCall": {"name": "sky", "args": ARGUMENTS}, "thoughtSignature": "x"},
            ],
        },
        {"role": "user", "parts": [{"function_response": {"name": "sky", "response": RESULT}}]},
        {"role": "model", "parts": [{"text": "Yes."}]},
    ],
    "responses": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Wet?"}]},
        {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": "Look."}],
            "content": [],
        },
        {
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Wait.", "logprobs": []}],
        },
        {"type": "function_call", "call_id": "c", **OPENAI_CALL["function"], "status": "completed"},
        {"type": "function_call_output", "call_id": "c", "output": json.dumps(RESULT)},
        {"role": "assistant", "content": None, "refusal": "Yes."},
    ],
    "anthropic": [
        {"role": "user", "content": "Wet?"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look.", "signature": "x"},
                {"type": "redacted_thinking", "data": "x"},
                SAID,
                {"type": "tool_use", "id": "c", "name": "sky", "input": ARGUMENTS},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": json.dumps(RESULT)}],
        },
        {"role": "assistant", "content": "Yes."},
    ],
    "bedrock": [
        {"role": "user", "content": [{"text": "Wet?"}, {"cachePoint": {"type": "default"}}]},
        {
            "role": "assistant",
            "content": [
                {"reasoningContent": {"reasoningText": {"text": "Look."}}},
                {"text": "Wait."},
                {"toolUse": {"toolUseId": "c", "name": "sky", "input": ARGUMENTS}},
            ],
        },
        {
            "role": "user",
            "content": [{"toolResult": {"toolUseId": "c", "content": [{"json": RESULT}]}}],
        },
        {"role": "assistant", "content": [{"text": "Yes."}]},
    ],
    "cohere": [
        {"role": "User", "message": "Wet?"},
        {"role": "Chatbot", "message": "Wait.", "tool_plan": "Look.", "tool_calls": [OPENAI_CALL]},
        {"role": "TOOL", "tool_results": [{"call": {"name": "sky"}, "outputs": RESULT}]},
        {"role": "CHATBOT", "content": "Yes."},
    ],
    "mistral": [
        {"role": "user", "content": "Wet?"},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": [SAID | {"text": "Look."}]}, SAID],
            "tool_calls": [OPENAI_CALL],
        },
        {"role": "tool", "tool_call_id": "c", "name": "sky", "content": json.dumps(RESULT)},
        {"role": "assistant", "content": "Yes.", "prefix": False},
    ],
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ABOUT = {"name": "sky", "description": "Looks up."}
TOOLS = [{"type": "function", "function": ABOUT | {"parameters": SCHEMA}}]
CHAT = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Ann."}]
READER = (
    "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}{{ tone }}"
    + PLAIN_TEMPLATE.replace("Assistant:", "Assistant:{{ ' Well,' if tone == 'slow' }}")
)


@pytest.mark.parametrize("name", FORMATS)
def test_each_hosted_format_gives_the_same_store(tmp_path, name):
    expected = store_of(tmp_path / "a", [{"messages": EXPECTED}], seq_len=512)
    store = store_of(tmp_path / "b", [{"messages": FORMATS[name]}], seq_len=512)
    assert store.fingerprint == expected.fingerprint
    assert len(targets(store, 0)) == 2
    columns = KeyRules.of(["input", "output", "args", "message", "text"], {"response": "context"})
    assert without_annotations(normalize(FORMATS[name], rules=columns)) == without_annotations(
        normalize(FORMATS[name])
    )
    once = normalize(FORMATS[name])
    assert [turn["role"] for turn in once] == [turn["role"] for turn in EXPECTED]


def test_a_result_keeps_its_link_to_the_call_and_text_beside_it_stays_the_users():
    result = {"type": "tool_result", "tool_use_id": "c", "content": [SAID]}
    assert without_annotations(normalize([{"role": "user", "content": [result, SAID]}])) == [
        {"role": "tool", "content": "Wait.", "tool_call_id": "c"},
        {"role": "user", "content": "Wait."},
    ]


@pytest.mark.parametrize(
    "tools",
    [
        [{"functionDeclarations": [ABOUT | {"parameters": SCHEMA}]}],
        [ABOUT | {"input_schema": SCHEMA}],
        {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}]},
        [ABOUT | {"parameter_definitions": {"city": {"type": "str", "required": True}}}],
    ],
)
def test_hosted_tool_schemas_become_those_of_transformers(tools):
    assert normalize_tools(tools) == TOOLS
    assert normalize_tools(None, [TOOLS[0]["function"]]) == TOOLS


@pytest.mark.parametrize(("ask", "answer"), [("human", "assistant"), ("input", "output")])
def test_an_item_may_hold_a_question_and_its_answer(tmp_path, ask, answer):
    pairs = [{ask: "1?", answer: "No.", "weight": 0}, {ask: "2?", answer: "Yes."}]
    store = store_of(tmp_path / "s", [{"conversation": pairs}], seq_len=128)
    assert store.decode(store[0]["input_ids"]).startswith("User: 1?\nAssistant: No.")
    assert targets(store, 0) == [" Yes.<eos>"]


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ({"type": "image_url", "value": "a.png"}, "a.png"),
        ({"type": "image", "content": "a.png"}, "a.png"),
        ({"fileData": {"mimeType": "image/png", "fileUri": "a.png"}}, "a.png"),
        ({"inline_data": {"mime_type": "image/png", "data": "QQ=="}}, "data:image/png;base64,QQ=="),
        ({"type": "image", "source": {"type": "base64", "data": "QQ=="}}, "data:image;base64,QQ=="),
        ({"image": {"format": "png", "source": {"bytes": b"A"}}}, b"A"),
    ],
)
def test_image_parts_name_their_source_in_many_ways(part, source):
    [turn] = normalize([{"role": "user", "content": [part]}])
    assert turn["content"] == [{"type": "image", "image": source}]


@pytest.mark.parametrize("tone", ["warm", "slow"])
def test_documents_and_variables_reach_the_template_as_in_transformers(tone):
    given = {"documents": [{"title": "Log", "text": "Ann rang."}]}
    extras = read_extras(None, None, given["documents"], json.dumps({"tone": tone, "unused": ""}))
    template = Template(READER, {"eos_token": "<|im_end|>"}, [])
    options = {"chat_template": READER, "tokenize": False, "tone": tone, **given}
    apply = pretrained(SMOLLM).apply_chat_template
    assert template.render(CHAT, extras).text == apply(CHAT, **options)
    prompt = template.render_prompt(CHAT[:1], extras)
    assert prompt == (apply(CHAT[:1], add_generation_prompt=True, **options), [])


def test_a_records_variables_move_the_start_of_its_target():
    source = READER.replace("{{ message.content }}", "{{ 'Well, ' if tone }}{{ message.content }}")
    template = Template(source, {"eos_token": "$"}, [])
    for tone, target in (("slow", " Ann.$"), ("warm", " Well, Ann.$")):
        text, [(start, end)] = template.render(CHAT, Extras(variables={"tone": tone}))
        assert text[start:end] == target


def test_documents_whose_text_is_not_printed_are_refused():
    template = Template(READER, {"eos_token": "$"}, [])
    with pytest.raises(RecordError, match="leaves out the text of its documents"):
        template.render(CHAT, Extras(documents=[{"text": "Shown."}, {"body": "Lost."}]))


def test_what_the_template_would_drop_is_refused_and_the_advice_works(tmp_path):
    def text_of(columns, **settings):
        record = {"messages": CHAT} | columns
        store = store_of(tmp_path / "s", [record], seq_len=128, overwrite=True, **settings)
        return store.decode(store[0]["input_ids"])

    documents, variables = {"documents": ["Ann rang."]}, {"chat_template_kwargs": {"tone": "warm"}}
    with pytest.raises(DataError, match=r"--key-meanings documents=context .* --ignore-keys docum"):
        text_of(documents)
    assert text_of(documents, key_meanings="documents=context").startswith("User: Ann rang.")
    assert text_of(documents, chat_template=READER).startswith("[Ann rang.]User: Who?")
    with pytest.raises(DataError, match=r"no variable 'tone'.* --ignore-keys tone"):
        text_of(variables)
    assert text_of(variables, chat_template=READER).startswith("warmUser: Who?")
    assert text_of(documents | variables, ignore_keys="documents,tone") == text_of({})
