"""Make a plain prompt, or one conversation for the chat template, of a record's columns."""

import contextlib
import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Literal

from h5store.errors import RecordError
from h5store.preprocess import chat
from h5store.preprocess.chat.template import Rendered
from h5store.preprocess.chat.turns import Message, text_part, to_json
from h5store.preprocess.keys import KeyRules, is_empty, words
from h5store.preprocess.records import images
from h5store.preprocess.records.cells import (
    Values,
    from_json_text,
    holds_turns,
    is_conversational,
    string,
)
from h5store.preprocess.records.examples import (
    Context,
    Dropped,
    Example,
    UnclearKey,
    unexpected_image,
    with_images,
)
from h5store.preprocess.tokenize.encoding import Text, without_bos_eos

Use = Literal["chat", "side", "prompt"]  # of a conversation. A side is one of a pair.

_INSTRUCTION, _INPUT, _RESPONSE = "### Instruction:\n", "### Input:\n", "### Response:\n"
_BESIDE_A_PROMPT = frozenset({"instruction", "input", "context", "options"})
# How a prompt ends when someone has already laid it out for the reply.
_REPLY_HEADER = re.compile(
    r"(^|\n)\s*(#{2,} ?(Response|Assistant|Answer|Output):?|Assistant:)\s*$|(\sASSISTANT:|\[/INST\]"
    r"|<\|im_start\|>assistant|<[|｜][aA]ssistant[|｜]>|<start_of_turn>model"
    r"|assistant<\|end_header_id\|>)\s*(<think>\s*)?$"
)
# A speaker's name at the start of a paragraph, or else of a line, of a transcript.
_NAME = r"(?:#{2,3} ?)?(Human|User|Assistant|System|HUMAN|USER|ASSISTANT|SYSTEM):[ ]?"
_AT_PARAGRAPH, _AT_LINE = re.compile(rf"(?:^\s*|\n\n){_NAME}"), re.compile(rf"(?:^\s*|\n+){_NAME}")


def is_laid_out(prompt: str) -> bool:
    """Say whether a prompt already ends with the heading or the header of a reply."""
    ending = prompt[-60:]
    has_mark = ":" in ending or ">" in ending or "]" in ending or "#" in ending
    return has_mark and _REPLY_HEADER.search(ending) is not None


def prompt_text(values: Values) -> str:
    """Return the text before a completion: a prompt as it is, an instruction under headings."""
    text = _earlier_text(values) if "system" in values or "history" in values else ""
    if "instruction" not in values:
        return text + question(values) + ("\n" if "options" in values else "")
    instruction, given = string(values, "instruction"), string(values, "input")
    if is_laid_out(instruction):
        if given.strip() in instruction:
            given = ""
        return text + paragraphs(context_text(values), given, options_text(values), instruction)
    if not instruction.startswith(_INSTRUCTION.rstrip()):
        text += _INSTRUCTION
    text += f"{instruction}\n\n"
    if "context" in values or "options" in values:
        given = paragraphs(context_text(values), given, options_text(values))
    if given.strip():
        text += f"{_INPUT}{given}\n\n"
    return text + _RESPONSE


def _earlier_text(values: Values) -> str:
    system = string(values, "system")
    text = f"{system}\n\n" if system else ""
    for asked, answer in history(values):
        text += f"{_INSTRUCTION}{asked}\n\n{_RESPONSE}{answer}\n\n"
    return text


def question(values: Values) -> str:
    """Return all that a record asks, with no headings."""
    if _BESIDE_A_PROMPT.isdisjoint(values):
        return string(values, "prompt")
    asked = [string(values, role) for role in ("instruction", "prompt", "input")]
    return paragraphs(context_text(values), *asked, options_text(values))


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def history(values: Values) -> list[list[str]]:
    pairs = values.get("history") or []
    if not isinstance(pairs, list) or not all(map(_is_exchange, pairs)):
        raise RecordError(
            "the history must be a list of turns, or of [question, answer] pairs; to leave it "
            "out, pass --ignore-keys history",
            "bad history",
        )
    return pairs


def _is_exchange(pair: object) -> bool:
    return isinstance(pair, list) and [*map(type, pair)] == [str, str]


def context_text(values: Values) -> str:
    """Return the passages that the prompt does not hold already."""
    if "context" not in values:
        return ""
    asked = [values.get(role) for role in ("instruction", "prompt", "input", "text")]
    passages = []
    for value in values["context"].values():
        for passage in value if isinstance(value, list | tuple) else [value]:
            if isinstance(passage, dict) and passage.keys() - {"title"} == {"text"}:
                passage = "\n".join(
                    _as_text(passage[k]) for k in ("title", "text") if passage.get(k)
                )
            text = _as_text(passage)
            if not any(isinstance(one, str) and text.strip() in one for one in asked):
                passages.append(text)
    return paragraphs(*passages)


def options_text(values: Values) -> str:
    """Return one line for each answer to choose from, as in `B. pear`."""
    if "options" not in values:
        return ""
    options = _labelled(values["options"])
    answer = str(values.get("completion", "")).strip()
    if answer.isdecimal() and not any(answer in option for option in options):
        raise RecordError(
            f"the answer {answer} is the number of an option, counted from 0 or from 1; write the "
            "answer out with --record-fn",
            "unclear answer",
        )
    lines = []
    for label, text in options:
        has_label = re.match(rf"\(?{re.escape(label)}[.):] ", text)
        lines.append(text if has_label else f"{label}. {text}")
    return "\n".join(lines)


def _labelled(columns: dict[str, object]) -> list[tuple[str, str]]:
    if len(columns) > 1:  # a column for each option: `A`, `option_b`, `choice3`
        endings = [(words(name) or ("",))[-1] for name in columns]
        if all(len(ending) == 1 for ending in endings):
            return _paired([ending.upper() for ending in endings], list(columns.values()))
        return _paired(ascii_uppercase, list(columns.values()))
    [options] = map(from_json_text, columns.values())
    if isinstance(options, dict) and isinstance(options.get("text"), list):
        return _paired(options.get("label") or ascii_uppercase, options["text"])
    if isinstance(options, dict):
        return _paired(list(options), list(options.values()))
    if not isinstance(options, list | tuple):
        raise RecordError(
            "the options are one text, not a list; give their column the meaning context",
            "bad options",
        )
    if all(isinstance(one, dict) and one.keys() >= {"label", "text"} for one in options):
        return _paired([one["label"] for one in options], [one["text"] for one in options])
    return _paired(ascii_uppercase, options)


def _paired(labels: Sequence[object], options: Sequence[object]) -> list[tuple[str, str]]:
    if len(options) > len(labels):
        raise RecordError(f"it has {len(options)} options, too many to label", "bad options")
    pairs = zip(labels, options, strict=False)
    return [(str(label), _as_text(option)) for label, option in pairs if not is_empty(option)]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)


def answered(prompt: str, answer: str) -> Text:
    """Join a prompt and its answer, which alone is the target."""
    if not answer:
        raise Dropped("the completion is empty", "empty completion")
    return Text(prompt + answer, [(len(prompt), len(prompt) + len(answer))])


def with_image_tags(values: Values, token: str) -> Values:
    """Put a tag for each of a record's images before a plain prompt that has none."""
    role = "instruction" if "instruction" in values else "prompt"
    prompt = values.get(role)
    if not isinstance(prompt, str):
        return values
    if images.TAG not in prompt and token not in prompt:
        prompt = f"{images.TAG}\n" * len(images.listed(values)) + prompt
    if not is_conversational(values):  # else the template may want parts in place of tags
        prompt = prompt.replace(images.TAG, token)
    return values | {role: prompt}


def transcript_turns(text: str) -> list[Message] | None:
    """Return the turns of a text such as `Human: Hi.\\n\\nAssistant: Hello.`, if it is one."""
    if not _AT_PARAGRAPH.match(text):
        return None
    for pattern in (_AT_PARAGRAPH, _AT_LINE):
        _, *pieces = pattern.split(text)
        speakers = [speaker.lower() for speaker in pieces[::2]]
        if "assistant" in speakers[1:]:
            said = zip(speakers, pieces[1::2], strict=True)
            return [{"role": speaker, "content": content} for speaker, content in said]
    return None


def whole_turns(values: Values, context: Context) -> list[Message]:
    """Return the turns of a record that holds its whole conversation in one column."""
    turns = chat.normalize(values["messages"], mask=values.get("mask"), rules=context.rules)
    return _with_context(with_system(turns, values, context), values)


def prompt_turns(values: Values, context: Context) -> list[Message]:
    """Return the turns before a reply, less the system column's."""
    prompt = values.get("prompt", values.get("instruction"))
    earlier = values.get("history")
    if not holds_turns(earlier):
        earlier = []
        for asked, answer in history(values):
            earlier += [_turn("user", asked), _turn("assistant", answer)]
        earlier = [turn for turn in earlier if turn["content"]]
    earlier = _normalized(earlier, context)
    if isinstance(prompt, list | dict):
        turns = _with_context(_normalized(prompt, context), values)
    else:
        turns = _normalized(_asked_turns(question(values)), context)
    if _starts_with(turns, earlier) or _starts_with(earlier[::-1], turns[::-1]):
        return max(turns, earlier, key=len)  # one column repeats a part of the other
    return earlier + turns


def _asked_turns(question: str) -> list[Message]:
    if not question:
        return []
    if is_laid_out(question):
        turns = transcript_turns(question)
        if turns and not turns[-1]["content"].strip():
            return turns[:-1]
        raise RecordError(
            f"the prompt is laid out for a reply already, as it ends with {question[-24:]!r}, and "
            "the chat template would wrap it again; pass --no-as-chat",
            "prompt wrapped twice",
        )
    return [_turn("user", question)]


def reply_turns(values: Values, role: str, context: Context) -> list[Message]:
    reply = values[role]
    if isinstance(reply, list | dict):
        return _normalized(reply, context)
    text, prompt = string(values, role), values.get("prompt", values.get("instruction"))
    if isinstance(prompt, str) and is_laid_out(prompt):
        text = text.removeprefix(" ")  # the space after a transcript's `Assistant:`
    turn = _turn("assistant", text)
    if context.encoder.holds_control(text):
        turn = _without_eos(turn, context)
    if values.get("reasoning"):
        turn["reasoning_content"] = string(values, "reasoning")
    return _normalized(turn, context)


def _without_eos(turn: Message, context: Context) -> Message:
    """The template ends a reply, so one that spells its own EOS would end twice."""
    is_plain = turn["role"] == "assistant" and isinstance(turn["content"], str)
    if not (context.single_bos_eos and is_plain):
        return turn
    bare = without_bos_eos(Text(turn["content"]), context.encoder.tokenizer, adds_eos=True)
    return turn | {"content": bare.text}


def joined_turns(
    prompt: list[Message], reply: list[Message], values: Values, context: Context
) -> tuple[list[Message], int]:
    """Return a prompt and a reply as one conversation, and how many turns are the prompt's."""
    given = values.get("prompt", values.get("instruction"))
    if _starts_with(reply, prompt):
        prompt = []
    elif opens_a_conversation(reply) and not isinstance(given, list):  # it repeats the prompt
        prompt, reply = [], _with_context(reply, values)
    turns = with_system([*prompt, *reply], values, context)
    return turns, len(turns) - len(reply)


def _starts_with(turns: list[Message], start: list[Message]) -> bool:
    return chat.without_annotations(turns[: len(start)]) == chat.without_annotations(start)


def with_system(turns: list[Message], values: Values, context: Context) -> list[Message]:
    system = values.get("system")
    if system is None:
        return turns
    given = system if isinstance(system, list | dict) else string(values, "system")
    return chat.with_system(turns, given, context.rules)


def opens_a_conversation(turns: list[Message]) -> bool:
    return bool(turns) and turns[0]["role"] in ("system", "user")


def last_reply_start(turns: list[Message]) -> int:
    """Return the number of the turn after the user's last. A reply may hold calls and results."""
    asked = [number for number, turn in enumerate(turns) if turn["role"] in ("system", "user")]
    return asked[-1] + 1 if asked else 0


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _normalized(turns: object, context: Context) -> list[Message]:
    if not turns:
        return []
    return chat.normalize(turns if isinstance(turns, list) else [turns], rules=context.rules)


def _with_context(turns: list[Message], values: Values) -> list[Message]:
    """Put a record's context before the user's first turn, and its options after the last."""
    if "context" not in values and "options" not in values:
        return turns
    asked = [number for number, turn in enumerate(turns) if turn["role"] == "user"]
    if not asked:
        raise RecordError("it has no user turn to put its context in", "malformed conversation")
    turns = list(turns)
    said = " ".join(str(turn["content"]) for turn in turns)
    passages = context_text(values | {"prompt": said})
    turns[asked[0]] = _between(passages, turns[asked[0]], "")
    turns[asked[-1]] = _between("", turns[asked[-1]], options_text(values))
    return turns


def _between(before: str, turn: Message, after: str) -> Message:
    if isinstance(turn["content"], str):
        return turn | {"content": paragraphs(before, turn["content"], after)}
    first = [text_part(f"{before}\n\n")] if before else []
    last = [text_part(f"\n\n{after}")] if after else []
    return turn | {"content": [*first, *turn["content"], *last]}


def shows_images(values: Values, rules: KeyRules) -> bool:
    if images.listed(values):
        return True
    for role in ("messages", "prompt", "chosen"):
        with contextlib.suppress(RecordError):  # it is no conversation, or is reported later
            if images.has_parts(chat.normalize(values.get(role), rules=rules)):
                return True
    return False


def _rendered(
    turns: list[Message], given: int, values: Values, context: Context, use: Use
) -> list[Rendered]:
    if context.template is None:
        raise UnclearKey(
            "it holds turns, and the first records are plain text. Pass --as-chat to put them all "
            "through the chat template, or prepare the two kinds apart",
            "unclear key",
        )
    if given and not context.trains_prompts:
        prompt = [t | {"train": False} if t["role"] == "assistant" else t for t in turns[:given]]
        turns = prompt + turns[given:]
    variables = values.get("variables")
    if "variable" in values:
        variables = from_json_text(variables) or {}
        if isinstance(variables, dict):
            variables = variables | values["variable"]
    tools, functions = values.get("tools"), values.get("functions")
    extras = chat.read_extras(tools, functions, values.get("documents"), variables)
    guarded = context.encoder.guarded
    if any(extras):
        extras = chat.Extras(guarded(extras[0]), guarded(extras[1]), guarded(extras[2]))
    if context.encoder.holds_control(turns):
        turns = guarded([_without_eos(turn, context) for turn in turns])
    if use == "prompt":
        return [context.template.render_prompt(turns, extras)]
    if use == "chat" and context.per_turn:
        return context.template.render_turns(turns, extras)
    return [context.template.render(turns, extras)]


def record_turns(values: Values, context: Context) -> tuple[list[Message], int]:
    """Return a record's conversation, and how many of its first turns are only a prompt."""
    if "messages" in values:
        return whole_turns(values, context), 0
    if values["completion"] == "":
        raise Dropped("the completion is empty", "empty completion")
    reply = reply_turns(values, "completion", context)
    return joined_turns(prompt_turns(values, context), reply, values, context)


def chat_examples(
    turns: list[Message], given: int, values: Values, context: Context, use: Use = "chat"
) -> list[Example]:
    """Render a conversation whose first `given` turns are no targets."""
    all_images: list[object] = []
    if context.images or "image" in values or images.has_parts(turns):
        all_images = images.listed(values, turns)
        if context.images and context.template:
            turns = context.images.tagged(turns, context.template.takes_image_parts)
        elif images.has_parts(turns):
            raise unexpected_image()
    samples = _rendered(turns, given, values, context, use)
    examples, content = [], chat.without_annotations(turns)
    for number, sample in enumerate(samples, 1):
        shown = all_images
        if context.images and number < len(samples):  # a later turn may bring more images
            shown = all_images[: sample.text.count(context.images.token)]
        text = Text(*sample, rendered=True)
        examples.append(with_images(Example((text,), content), shown, context))
    return examples


def prompt_examples(values: Values, context: Context) -> list[Example]:
    """Render all that comes before a record's last reply, and then the generation prompt."""
    if "messages" in values:
        turns = whole_turns(values, context)
    else:
        turns = with_system(prompt_turns(values, context), values, context)
    while turns and turns[-1]["role"] == "assistant":
        turns = turns[:-1]
    if all(turn["role"] == "system" for turn in turns):
        raise Dropped("the prompt is empty", "empty prompt")
    return chat_examples(turns, 0, values, context, "prompt")
