"""The columns by which each kind of record is known. A new layout of columns is one row."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from h5store.errors import RecordError
from h5store.preprocess.records import cells
from h5store.preprocess.records.cells import Values, flag_of, holds_turns, value_at

Names = dict[str, tuple[str, ...]]  # by role, the columns that may hold it
Test = Callable[[object], object]  # true if a column's first value suits a role


class Preset(NamedTuple):
    """One way in which data sets lay out a task."""

    task: str
    title: str
    needs: Names
    takes: Names
    also: tuple[str, ...] = ()  # the tasks that --task may make of it
    tests: Mapping[str, Test] = {}  # by role, in place of `suits`
    unless: Names = {}  # per-token columns, which show that the records are something else
    unpack: Callable[[object], Values] | None = None  # `replies`, into the roles of its task
    by_flag: bool = False  # it is chosen only by --task

    def suits(self, role: str, name: str, value: object) -> bool:
        if self.unpack and role == "replies":
            try:
                return bool(self.unpack(value))
            except RecordError:
                return False
        return bool(self.tests[role](value)) if role in self.tests else suits(role, name, value)


TESTED_ROLES = ("messages", "input", "history", "context", "system", "functions", "verdict")


def suits(role: str, name: str, value: object) -> bool:
    """Say whether a column can have a role. One that cannot is left unused."""
    parsed = cells.from_json_text(value)
    match role:
        case "messages":  # under a less certain name, a dialogue may be plain text
            is_text = isinstance(value, str) and not value.lstrip().startswith("[")
            return name in ("messages", "conversations") or not is_text
        case "input":
            return isinstance(value, str | int | float) and not holds_turns(value)
        case "history":
            return (name == "history" and isinstance(parsed, list)) or holds_turns(value)
        case "context":
            passages = value if isinstance(value, list) else [value]
            is_text = all(isinstance(passage, str) for passage in passages)
            return is_text and cells.is_prose(value) and not holds_turns(value)
        case "system":
            return name in ("system", "system_prompt") or isinstance(value, str | list | dict)
        case "functions":
            schemas = map(cells.from_json_text, parsed if isinstance(parsed, list) else [None])
            return all(isinstance(schema, dict) for schema in schemas)
    return role != "verdict" or cells.verdict_of(value) is not None


def is_per_token(value: object) -> bool:
    if isinstance(value, str):
        return len(re.findall(r"\d+", value)) > 1
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def _awaits_a_reply(value: object) -> bool:
    speaker = value_at(value, "-1.role") or value_at(value, "-1.from")
    return str(speaker).lower() in ("user", "human")


def _is_reply(value: object) -> bool:
    return not isinstance(value, bool | int | float) and flag_of(value) is None and value != ""


def _scored_pair(value: object) -> Values:
    """Return the chosen and the rejected reply from Gemini's `completions`."""
    replies = cells.from_json_text(value)
    if isinstance(replies, list) and len(replies) == 2:
        by_score = {flag_of(value_at(one, "score")): value_at(one, "completion") for one in replies}
        if by_score.get(True) and by_score.get(False):
            return {"chosen": by_score[True], "rejected": by_score[False]}
    raise RecordError("its completions must be two, with the scores 1 and 0", "not a pair")


def _candidate_pair(value: object) -> Values:
    """Return the prompt, and the chosen and the rejected reply from the last of Bedrock's turns."""
    turns, labels = cells.from_json_text(value), ("preferred", "non-preferred")
    candidates = value_at(turns, "-1.candidates")
    if isinstance(candidates, list) and len(candidates) == 2:
        by_label = {str(value_at(one, "preferenceLabel")): one for one in candidates}
        if by_label.keys() == set(labels):
            contents = [by_label[label].get("content") for label in labels]
            chosen, rejected = ({"role": "assistant", "content": content} for content in contents)
            return {"prompt": turns[:-1], "chosen": chosen, "rejected": rejected}
    message = "its last turn must have a preferred and a non-preferred candidate"
    raise RecordError(message, "not a pair")


# The roles that a flag such as --text-column can give to a column.
FLAGGED_ROLES = (
    *("text", "pair", "label", "ids", "prompt", "completion"),
    *("messages", "chosen", "rejected", "image"),
)
MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue")
INSTRUCTIONS = ("instruction", "question", "query", "problem")
VERDICTS = ("label", "kto_tag")
# These are taken only if they hold turns.
_OTHER_MESSAGES = (
    *("contents", "dialog", "turns", "trajectory", "input"),
    *("body.messages", "request.messages", "request.contents"),
)
_ANSWERS = ("output", "response", "answer", "completion", "solution")
_LABELS = ("label", "labels", "class", "category", "sentiment", "target")
_TEXTS = ("text", "sentence", "content", "review")
_IMAGES = ("images", "image")
_SOURCES = (
    *("source", "src", "input", "inputs", "input_text"),
    *("document", "article", "dialogue", "text"),
)
_TARGETS = ("target", "tgt", "targets", "target_text", "summary", "highlights")
_SIDE_NOUNS = ("response", "messages", "conversation", "completion", "output", "answer", "text")
_CHOSEN = (
    *("chosen", "preferred_output", "preferred", "response_chosen", "text_chosen"),
    *(f"chosen_{noun}" for noun in _SIDE_NOUNS),
)
_REJECTED = (
    *("rejected", "non_preferred_output", "dispreferred", "response_rejected", "text_rejected"),
    *(f"rejected_{noun}" for noun in _SIDE_NOUNS),
)
_SYSTEM = (
    *("system", "system_prompt", "system_message", "system_instruction", "systemInstruction"),
    *("preamble", "body.system", "request.system_instruction", "request.systemInstruction"),
)
_TOOLS = ("tools", "toolConfig.tools", "input.tools", "body.tools", "request.tools")
_CHAT: Names = {
    "system": _SYSTEM,
    "tools": _TOOLS,
    "image": _IMAGES,
    "functions": ("functions",),
    "documents": ("documents",),
    "variables": ("chat_template_kwargs", "template_kwargs", "template_variables"),
}
_MASK: Names = {"mask": ("loss_mask", "loss_masks", "train_mask", "message_loss_mask")}
_EARLIER: Names = {"history": ("history", "chat_history", "context", "input")}
_PROMPTED: Names = _CHAT | {"context": ("context",)}
_ALPACA: Names = {"input": ("input", "context", "instances.0.input")} | _EARLIER | _PROMPTED
_PROMPTS = ("prompt", *MESSAGES, *INSTRUCTIONS, "input.messages", "contents")
_PAIRED = ("chat", "seq2seq", "completion")
_IDS: Names = {"ids": ("input_ids",)}
_PADDING: Names = {"attention_mask": ("attention_mask",)}
_TOKEN_MASKS: Names = {
    "label": ("labels", "label"),
    "loss_mask": ("loss_mask",),
    "completion_mask": ("completion_mask",),
    "assistant_masks": ("assistant_masks", "assistant_mask"),
}
_BOUNDARIES: Names = {
    "position_ids": ("position_ids",),
    "seq_lengths": ("seq_lengths", "seq_lens", "sequence_lengths", "doc_lens", "document_lengths"),
    "cu_seqlens": ("cu_seqlens", "cu_seq_lens", "cu_seq_lens_q", "cu_seqlens_q"),
    "document_ids": ("document_ids", "doc_ids", "sequence_ids", "sequence_id", "seq_idx"),
}
_CLASSES = "texts with classes"
_VERDICT: Names = {"verdict": VERDICTS}

# The kinds of record. A row of the table adds the columns that it needs, and those that it takes.
_pairs = partial(Preset, "preference", "preference pairs", also=("chat",))  # which stay pairs
_chats = partial(Preset, "chat", "conversations")
_completed = partial(Preset, "completion", "prompts and completions", also=_PAIRED)
_instructed = partial(Preset, "completion", "instructions and responses", also=_PAIRED)
_prompts = partial(Preset, "prompt", "prompts", by_flag=True)
_judged = partial(Preset, "unpaired", "replies with verdicts", by_flag=True)

# The first preset whose columns are all there wins.
PRESETS = (
    Preset(
        "classification",
        "token ids with classes",
        _IDS | {"label": _TOKEN_MASKS["label"]},
        _PADDING,
        tests={"label": lambda label: not is_per_token(label)},
        unless=_TOKEN_MASKS,
    ),
    Preset(
        "tokens",
        "token ids",
        _IDS,
        _TOKEN_MASKS | _PADDING | _BOUNDARIES,
        tests=dict.fromkeys(("label", *_BOUNDARIES), is_per_token),
    ),
    _pairs({"chosen": _CHOSEN, "rejected": _REJECTED}, {"prompt": _PROMPTS} | _ALPACA),
    _pairs(  # ms-swift: the conversation is the chosen side
        {"chosen": MESSAGES, "rejected": _REJECTED},
        _CHAT,
        tests={"chosen": holds_turns, "rejected": _is_reply},
    ),
    _pairs(
        {"prompt": _PROMPTS, "chosen": _ANSWERS, "rejected": _REJECTED},
        _ALPACA,
        tests={"rejected": _is_reply},
    ),
    _pairs({"prompt": ("contents",), "replies": ("completions",)}, _CHAT, unpack=_scored_pair),
    _pairs({"replies": ("messages",)}, _CHAT, unpack=_candidate_pair),
    _completed(
        {"prompt": (*MESSAGES, *_OTHER_MESSAGES), "completion": _ANSWERS},
        _CHAT,
        also=("chat",),
        tests={"prompt": _awaits_a_reply},
    ),
    _chats({"messages": MESSAGES}, _CHAT | _MASK),
    _completed({"prompt": ("prompt",), "completion": ("completion",)}, _EARLIER | _PROMPTED),
    _instructed({"instruction": (*INSTRUCTIONS, "prompt"), "completion": _ANSWERS}, _ALPACA),
    Preset(
        "classification",
        "pairs of texts with classes",
        {
            "text": ("sentence1", "premise", "question1", "text1", "question", "text"),
            "pair": ("sentence2", "hypothesis", "question2", "text2", "sentence", "text_pair"),
            "label": _LABELS,
        },
        {},
    ),
    Preset("classification", _CLASSES, {"text": _TEXTS, "label": ("label", "labels")}, {}),
    Preset("caption", "images with captions", {"image": _IMAGES, "text": ("caption",)}, {}),
    _chats(  # AutoTrain
        {"messages": ("text",)},
        _CHAT | _MASK,
        tests={"messages": lambda text: cells.spells_turns(text) and holds_turns(text)},
    ),
    Preset("text", "text", {"text": ("text",)}, {}),
    Preset("caption", "images with captions", {"image": _IMAGES, "text": ("text",)}, {}),
    _instructed(
        {"instruction": ("input", "inputs"), "completion": (*_ANSWERS, "outputs")},
        {"history": ("history", "chat_history", "context")} | _PROMPTED,
    ),
    Preset(
        "seq2seq", "sources and targets", {"prompt": _SOURCES, "completion": _TARGETS}, {}, _PAIRED
    ),
    Preset("text", "text", {"text": ("content", "sentence")}, {}),
    Preset("classification", _CLASSES, {"text": _TEXTS, "label": _LABELS}, {}),
    _chats(
        {"messages": _OTHER_MESSAGES},
        _CHAT | _MASK | {"system": (*_SYSTEM, "instructions")},
        tests={"messages": holds_turns},
    ),
    _completed(
        {
            "prompt": ("prompt", "input_text", "text_input"),
            "completion": ("generation", "output_text", "output"),
        },
        _PROMPTED,
    ),
    Preset(
        "completion",
        "labelled segments",
        {"segments": ("segments",)},
        {},
        tests={"segments": lambda segments: flag_of(value_at(segments, "0.label")) is not None},
    ),
    _prompts(
        {"prompt": ("prompt", "raw_prompt")}, _EARLIER | _PROMPTED, tests={"prompt": holds_turns}
    ),
    _prompts(
        {"messages": (*MESSAGES, *_OTHER_MESSAGES, "input.messages")},
        _CHAT,
        tests={"messages": holds_turns},
    ),
    _prompts({"prompt": ("prompt",)}, _EARLIER | _PROMPTED),
    _prompts({"instruction": (*INSTRUCTIONS, "input")}, _ALPACA),
    _judged(
        {"prompt": ("prompt", *MESSAGES), "completion": ("completion",)} | _VERDICT,
        _EARLIER | _PROMPTED,
    ),
    _judged({"messages": MESSAGES} | _VERDICT, _CHAT | _MASK),
    _judged(
        {"instruction": (*INSTRUCTIONS, "prompt", "input"), "completion": _ANSWERS} | _VERDICT,
        _ALPACA,
    ),
)
