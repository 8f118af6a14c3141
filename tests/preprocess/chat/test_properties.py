"""Generated conversations on every template that trl ships, and on one for each known habit."""

import json
import random
import re
from datetime import datetime

import pytest
from chat_habits import HABITS
from made import trl_templates
from transformers.utils import chat_template_utils

from h5store.errors import RecordError
from h5store.preprocess.chat import Extras, Template, normalize

FOLDER = trl_templates()
SHIPPED = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
SPECIAL = {"bos_token": "<bos>", "eos_token": "<eos>"}
# Each text is one numbered word, whose stem says who wrote it.
WORD = re.compile(r"(?:system|asked|result|about|thought|said|city)\d+")
WRITTEN = re.compile(r"(?:thought|said|city)\d+")
PLACE = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}}
ABOUT = {"name": "sky", "description": "about0", "parameters": PLACE}
TOOLS = [{"type": "function", "function": ABOUT}]


class Pinned(datetime):
    @classmethod
    def now(cls):
        return cls(2024, 7, 26)


@pytest.fixture(autouse=True)
def pinned_date(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", Pinned)


def reply(rng, number, calls, with_id):
    """Return an assistant turn, whose reasoning is in any spelling or none."""
    said = f"said{number}" if rng.random() < (0.3 if calls else 0.9) else ""
    turn, thought = {"role": "assistant", "content": said}, f"thought{number}"
    spelling = rng.choice([None, None, None, "reasoning_content", "thinking", "part", "text"])
    if spelling == "text":
        turn["content"] = f"<think>\n{thought}\n</think>\n\n{said}"
    elif spelling == "part":
        parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": said}]
        turn["content"] = parts[: 1 + bool(said)]
    elif spelling:
        turn[spelling] = thought
    for n in range(number, number + calls):
        function = {"name": "sky", "arguments": {"place": f"city{n}"}}
        call = {"type": "function", "id": with_id.format(n), "function": function}
        turn.setdefault("tool_calls", []).append(call)
    return turn


def conversation(rng):
    turns = [{"role": "system", "content": "system0"}] * (rng.random() < 0.4)
    with_id = rng.choice(["Xsky{:05}", "Xsky{:05}", "functions.sky:{}", "call-{}"])
    has_tools = rng.random() < 0.6
    for _ in range(rng.choice([1, 1, 2, 3])):
        turns.append({"role": "user", "content": f"asked{len(turns)}"})
        for _ in range(rng.choice([0, 1, 1, 2]) * has_tools):
            turns.append(reply(rng, 10 * len(turns), rng.choice([1, 1, 2]), with_id))
            for call in turns[-1]["tool_calls"]:
                result = {"role": "tool", "content": f"result{len(turns)}"}
                turns.append(result | {"tool_call_id": call["id"]})
        turns.append(reply(rng, 10 * len(turns), 0, with_id))
    if has_tools and rng.random() < 0.25:
        turns[-1] = reply(rng, 10 * len(turns), 1, with_id)
    return turns, TOOLS if has_tools else None


def split_up(turns):
    """Write each call as a turn of its own, as ms-swift and ShareGPT do."""
    for turn in turns:
        yield {key: turn[key] for key in turn if key != "tool_calls"}
        for call in turn.get("tool_calls", ()):
            yield {"role": "tool_call", "content": json.dumps(call)}


def build(source, **options):
    # There is no tokenizer to ask, so whatever looks like a control token counts as one.
    controls = re.findall(r"""<[^<>\s'"]+>|\[/?[A-Z_]+\]""", source)
    return Template(source, SPECIAL, controls, **options)


def by_transformers(source, turns, tools, **variables):
    """Return its text, or None if it raises or prints a list of parts as a list."""
    try:
        (text,), _ = chat_template_utils.render_jinja_template(
            [turns], tools, chat_template=source, **SPECIAL, **variables
        )
    except Exception:
        return None
    return None if re.search(r"""['"]type['"]: ['"](text|thinking)""", text) else text


def needed_words(turns, tools):
    """All but the reasoning of earlier turns."""
    words = WORD.findall(json.dumps([turns[:-1], tools]))
    return {word for word in words if "thought" not in word} | {*WORD.findall(str(turns[-1]))}


def says_nothing(turn):
    return turn["role"] == "assistant" and not re.search("said|city", str(turn))


def with_advice_followed(source, template, turns, tools):
    """Return the rendering, and the options that the errors named. None if they name no flag."""
    options = {"variables": {}, "ignored": frozenset()}
    for _ in range(4):
        try:
            return template.render(normalize(turns), Extras(tools)), options
        except RecordError as error:
            message = str(error)
        if variable := re.search(r"--template-variables (\w+)=(\w+)", message):
            value = {"true": True, "false": False}.get(variable[2], variable[2])
            options["variables"] |= {variable[1]: value}
        elif key := re.search(r"--ignore-keys (\w+)", message):
            options["ignored"] |= {key[1]}
        else:
            assert re.search("--chat-template|template refused the conversation: .", message)
            return None, options
        template = build(source, **options)
    raise AssertionError(f"the advice does not settle it: {message}")


def check(source, template, turns, tools, marked=None):
    """Hold one conversation to every rule. Say whether it was rendered."""
    rendered, options = with_advice_followed(source, template, turns, tools)
    needed = needed_words(turns, tools)
    expected = by_transformers(source, turns, tools, **options["variables"])
    is_whole = expected is not None and needed <= {*WORD.findall(expected)}
    if rendered is None:
        is_odd = "call-" in str(turns) or any(map(says_nothing, turns))
        assert is_odd or not is_whole, "transformers shows it all"
        return False
    text, spans = rendered
    if options["ignored"]:
        needed = {word for word in needed if not word.startswith(("thought", "said"))}
    assert needed <= {*WORD.findall(text)}
    trained = "\0".join(text[start:end] for start, end in spans)
    assert WORD.findall(trained) == WRITTEN.findall(text)
    assert len(spans) >= sum(turn["role"] == "assistant" for turn in turns) - 1
    if not any(options.values()):
        assert template.render(normalize(list(split_up(turns))), Extras(tools)) == rendered

    # Earlier reasoning is kept where the template has room for it, even if spelled otherwise.
    parts = str([turn["content"] for turn in turns if isinstance(turn["content"], list)])
    is_alike = is_whole and WORD.findall(expected) == WORD.findall(text)
    if is_alike and all(word in text for word in WORD.findall(parts)) and not options["ignored"]:
        added = text.removeprefix(expected)
        assert re.fullmatch(r"\s*(<[^<>]+>)?", added), "only a missing end of turn may be added"
        if marked:
            with_targets = by_transformers(marked, turns, tools, **options["variables"])
            assert trained == "\0".join(re.findall("⟦(.*?)⟧", with_targets, re.S))
        prompt = by_transformers(
            source, turns[:-1], tools, add_generation_prompt=True, **options["variables"]
        )
        if prompt and text.startswith(prompt) and turns[-2]["role"] == "user":
            assert spans[-1][0] == len(prompt), "a reply starts where its prompt ends"
    return True


def check_many(source, seed, count, marked=None):
    template, rng, rendered = build(source), random.Random(seed), 0
    for _ in range(count):
        turns, tools = conversation(rng)
        try:
            rendered += check(source, template, turns, tools, marked)
            check_prompt(source, template, turns[:-1], tools)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{json.dumps(turns)}") from error
    return rendered / count


def check_prompt(source, template, turns, tools):
    expected = by_transformers(source, turns, tools, add_generation_prompt=True)
    words = {*WORD.findall(json.dumps([turns, tools]))}
    if expected and words <= {*WORD.findall(expected)} and "call-" not in str(turns):
        assert template.render_prompt(normalize(turns), Extras(tools)).text == expected


@pytest.mark.parametrize("habit", HABITS)
def test_each_habit_gives_the_marked_targets(habit):
    source = re.sub("[⟦⟧]", "", HABITS[habit])
    assert check_many(source, habit, 40, HABITS[habit]) > 0.7


@pytest.mark.slow
def test_every_shipped_template_gives_its_own_text_and_only_replies_as_targets():
    shares = []
    for name in SHIPPED:
        try:
            shares.append(check_many((FOLDER / f"{name}.jinja").read_text("utf-8"), name, 6))
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from error
    assert sum(shares) / len(shares) > 0.9
