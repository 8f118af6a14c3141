"""Every template that trl ships, against transformers' rendering and trl's marked twins."""

import json
import re
from collections import Counter
from datetime import datetime

import pytest
from made import trl_templates
from transformers.utils import chat_template_utils

from h5store.errors import RecordError
from h5store.preprocess.chat import Extras, Template, normalize

FOLDER = trl_templates()
SPECIAL = {"bos_token": "<bos>", "eos_token": "<eos>"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "IN9.", "parameters": CITY}}
]
FUNCTION = {"name": "sky", "arguments": {"city": "OUT1"}}
CALL = {"type": "function", "function": FUNCTION, "id": "call00001"}
THOUGHT = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "OUT2")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


# What the assistant writes holds OUT, and what it reads holds IN.
CONVERSATIONS = [
    ([one for n in "123" for one in (turn("user", f"IN{n}"), turn("assistant", f"OUT{n}"))], None),
    (
        [turn("system", "IN1"), turn("user", "IN2 Say assistant."), turn("assistant", "assistant")],
        None,
    ),
    ([turn("user", "IN1"), turn("assistant", "OUT1", **THOUGHT)], None),
    (
        [
            turn("user", "IN1"),
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "IN2", tool_call_id="call00001"),
            turn("assistant", "OUT2"),
        ],
        TOOLS,
    ),
]
# Text that only we (+) or only the twin (-) make a target, apart from white space.
KNOWN = {"-<eos>": "phi", "-<think>": "nemotron", "+</think>": ("deepseekv4", "glm")}


class Pinned(datetime):
    @classmethod
    def now(cls):
        return cls(2024, 7, 26)


def build(source):
    # There is no tokenizer to ask, so whatever looks like a control token counts as one.
    return Template(source, SPECIAL, re.findall(r"""<[^<>\s'"]+>|\[/?[A-Z_]+\]""", source))


def spellings(messages):
    """A conversation as users hand it to transformers. Each template takes one of these."""
    as_text = CALL | {"function": FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}}
    yield messages
    yield [one | {"tool_calls": [as_text]} if "tool_calls" in one else one for one in messages]
    yield [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]


def by_transformers(source, messages, tools, words):
    """Return the text and the marked spans, or None if no spelling shows all the words."""
    for spelling in spellings(messages):
        try:
            (text,), (spans,) = chat_template_utils.render_jinja_template(
                [spelling],
                tools,
                chat_template=source,
                return_assistant_tokens_mask=True,
                **SPECIAL,
            )
        except Exception:
            continue
        if all(word in text for word in words):
            return text, spans
    return None


def only(text, spans, others):
    """The stretches of text that are in `spans` and not in `others`."""
    inside = {i for span in spans for i in range(*span)}
    inside -= {i for span in others for i in range(*span)}
    kept = "".join(char if i in inside else "\0" for i, char in enumerate(text))
    return {piece.strip() for piece in kept.split("\0")} - {""}


def has_thinking_off(template):
    """Say whether the generation prompt closes the block of reasoning."""
    return template.render_prompt([turn("user", "IN1")]).text.rstrip().endswith("</think>")


def compare(name, source, template, messages, tools, twin):
    """Check one conversation, and say what it could be compared with."""
    try:
        text, spans = template.render(normalize(messages), Extras(tools))
    except RecordError as error:
        assert "reasoning of the last reply" in str(error), name
        return "refused"
    trained = "".join(text[start:end] for start, end in spans)
    assert len(spans) == sum(one["role"] == "assistant" for one in messages), name
    assert not re.search(r"IN\d", trained), name
    assert trained.count("OUT") == text.count("OUT"), name
    words = re.findall(r"(?:IN|OUT)\d", json.dumps([messages, tools]))
    shown = by_transformers(source, messages, tools, words)
    if shown is None:
        return "rewritten"
    expected, marked = shown
    assert text.removeprefix(expected) in ("", "<|user|>"), name  # GLM's last end of turn
    if twin is None:
        return "text"
    if twin != source:
        expected, marked = by_transformers(twin, messages, tools, words) or ("", [])
    if text != expected:  # the twin was edited further, so it is compared with itself
        return compare(name, twin, build(twin), messages, tools, twin if twin != source else None)
    differences = {"+" + piece for piece in only(text, spans, marked)}
    differences |= {"-" + piece for piece in only(text, marked, spans)}
    for difference in differences:
        if difference == "+<think>\nOUT2\n</think>" and has_thinking_off(template):
            continue
        assert name.startswith(KNOWN.get(difference, ())), (name, difference)
    return "other mask" if differences else "same mask"


@pytest.mark.slow
def test_text_and_masks_agree_with_trl(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", Pinned)
    results = Counter()
    for path in sorted(FOLDER.glob("*.jinja")):
        if path.stem.endswith("_training"):
            continue
        source, twin_path = path.read_text("utf-8"), path.with_stem(path.stem + "_training")
        twin = twin_path.read_text("utf-8") if twin_path.exists() else None
        template = build(source)
        for messages, tools in CONVERSATIONS:
            results[compare(path.stem, source, template, messages, tools, twin)] += 1
    assert results["same mask"] > results.total() / 3, results
