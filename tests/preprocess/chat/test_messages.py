import json

import pytest

from h5store.errors import RecordError
from h5store.preprocess.chat import normalize, with_system, without_annotations
from h5store.preprocess.chat.extras import normalize_tools
from h5store.preprocess.keys import KeyRules

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": None}}}
EXPECTED = [
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"sum": 1}'},
    {"role": "assistant", "content": "One.", "reasoning_content": "Easy."},
]
SHAREGPT = [
    {"from": "human", "value": "Add."},
    {"from": "function_call", "value": json.dumps(CALL["function"])},
    {"from": "observation", "value": {"sum": 1}},
    {"from": "GPT", "value": "One.", "thinking": "Easy.", "reasoning": "Easy."},
]
OPENAI_CALL = {"id": None, "function": {"name": "add", "arguments": '{"a": 1, "b": null}'}}
OPENAI = [
    {"role": "user", "content": "Add.", "tool_calls": None, "name": None},
    {"role": "assistant", "content": None, "tool_calls": [OPENAI_CALL], "weight": 1},
    {"role": "tool", "content": '{"sum": 1}', "tool_calls": []},
    {"role": "assistant", "content": "One.", "reasoning": "Easy."},
]
PARTS = [
    {"role": "user", "content": [{"type": "text", "text": "Ad"}, {"type": "text", "value": "d."}]},
    {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}]},
    {"role": "tool", "content": [{"type": "text", "text": None, "value": '{"sum": 1}'}]},
    {"role": "assistant", "content": [{"type": "reasoning", "value": "Easy."}, "One."]},
]


@pytest.mark.parametrize("turns", [EXPECTED, SHAREGPT, OPENAI, PARTS, json.dumps(SHAREGPT)])
def test_every_spelling_gives_the_same_messages(turns):
    assert without_annotations(normalize(turns)) == EXPECTED


def test_images_keep_their_place_and_keys():
    parts = [{"type": "image", "path": "a.png", "text": None}, {"type": "text", "value": "What?"}]
    assert normalize([{"role": "user", "content": parts}])[0]["content"] == [
        {"type": "image", "path": "a.png"},
        {"type": "text", "text": "What?"},
    ]


def test_a_system_column_opens_the_system_turn():
    system = {"role": "system", "content": "Be brief."}
    assert with_system(EXPECTED, "Be brief.", KeyRules()) == [system, *EXPECTED]
    assert with_system([system], "Be brief.", KeyRules()) == [system]
    assert with_system([system], "Be kind.", KeyRules())[0]["content"] == "Be kind.\n\nBe brief."


@pytest.mark.parametrize(
    ("turns", "complaint"),
    [
        ("hello", "as JSON"),
        ({"role": "user"}, "list of turns"),
        (["hello"], "turn 1: expected an object"),
        ([{"role": "user", "body": "x"}], "no content or value"),
        ([{"role": "user", "content": 7}], "expected text"),
        ([{"role": "user", "content": [{"type": "chart"}]}], "unknown part type 'chart'"),
        ([{"role": "user", "content": "x", "reasoning": "y"}], "cannot hold reasoning"),
        ([{"from": "function_call", "value": "add(1)"}], "tool call as JSON"),
        ([{"from": "function_call", "value": '{"arguments": {}}'}], "needs a name"),
        ([{"role": "assistant", "content": "x", "weight": 0.5}], "not 0.5"),
    ],
)
def test_what_cannot_be_read_is_refused(turns, complaint):
    with pytest.raises(RecordError, match=complaint):
        normalize(turns)


def test_tools_are_kept_as_written():
    tools = [{"name": "add", "parameters": {"properties": {"a": {"default": None}}}}]
    for written in (tools, json.dumps(tools), [json.dumps(tools[0])]):
        assert normalize_tools(written) == tools
    for nothing in (None, "", "[]", [], "null"):
        assert normalize_tools(nothing) is None
    with pytest.raises(RecordError, match="JSON objects"):
        normalize_tools("[1]")


CALLED = json.dumps(CALL["function"])


@pytest.mark.parametrize("role", ["function_call", "tool_call"])
def test_a_reply_and_the_calls_after_it_are_one_turn(role):
    turns = [("gpt", "<think>Hm.</think>"), (role, CALLED)]
    assert normalize([{"from": role, "value": value} for role, value in turns]) == [
        {"role": "assistant", "content": "<think>Hm.</think>", "tool_calls": [CALL]}
    ]


@pytest.mark.parametrize(
    "calls", [f"[{CALLED}, {CALLED}]", f"<tool_call>{CALLED}</tool_call>\n" * 2]
)
def test_a_call_turn_may_start_with_reasoning_and_text(calls):
    [turn] = normalize(
        [{"from": "function_call", "value": f"<think>\n{{Hm}}\n</think>\nSo.\n{calls}"}]
    )
    assert turn == {
        "role": "assistant",
        "content": "So.",
        "reasoning_content": "{Hm}",
        "tool_calls": [CALL, CALL],
    }
