"""Write a record's instruction, input, context and options as the text of a prompt."""

import json
import re
from collections.abc import Sequence
from string import ascii_uppercase

from h5store.errors import RecordError
from h5store.preprocess.keys import is_empty, words
from h5store.preprocess.records import images
from h5store.preprocess.records.cells import Values, from_json_text, string
from h5store.preprocess.records.examples import Context, Dropped
from h5store.preprocess.tokenize.encoding import Text

_INSTRUCTION, _INPUT, _RESPONSE = "### Instruction:\n", "### Input:\n", "### Response:\n"
_BESIDE_A_PROMPT = frozenset({"instruction", "input", "context", "options"})
# How a prompt ends when someone has already laid it out for the reply.
_REPLY_HEADER = re.compile(
    r"(^|\n)\s*(#{2,} ?(Response|Assistant|Answer|Output):?|Assistant:)\s*$|(\sASSISTANT:|\[/INST\]"
    r"|<\|im_start\|>assistant|<[|｜][aA]ssistant[|｜]>|<start_of_turn>model"
    r"|assistant<\|end_header_id\|>)\s*(<think>\s*)?$"
)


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
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def answered(prompt: str, answer: str) -> Text:
    """Join a prompt and its answer, which alone is the target."""
    if not answer:
        raise Dropped("the completion is empty", "empty completion")
    return Text(prompt + answer, [(len(prompt), len(prompt) + len(answer))])


def with_image_tags(values: Values, context: Context, rendered: bool) -> Values:
    """Put a tag for each of a record's images before a plain prompt that has none."""
    if not context.images:
        return values
    role = "instruction" if "instruction" in values else "prompt"
    prompt = values.get(role)
    if not isinstance(prompt, str):
        return values
    if images.TAG not in prompt and context.images.token not in prompt:
        prompt = f"{images.TAG}\n" * len(images.listed(values.get("image"), [])) + prompt
    if not rendered:
        prompt = prompt.replace(images.TAG, context.images.token)
    return values | {role: prompt}
