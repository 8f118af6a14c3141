"""From one record's values to what is to be tokenized. A new task is a function and a row."""

import os
from collections.abc import Callable
from typing import NamedTuple

from h5store.errors import RecordError
from h5store.preprocess import chat
from h5store.preprocess.chat.turns import Message
from h5store.preprocess.records import conversations, images
from h5store.preprocess.records.cells import (
    Values,
    flag_of,
    from_json_text,
    is_conversational,
    string,
    verdict_of,
)
from h5store.preprocess.records.examples import Context, Dropped, Example, with_images
from h5store.preprocess.records.pretokenized import packed_documents, tokenized
from h5store.preprocess.tokenize.encoding import Text, without_bos_eos

_SIDES = ("chosen", "rejected")


def _text(values: Values, context: Context) -> list[Example]:
    text = string(values, "text")
    return [Example((Text(text),), text)]


def _tokens(values: Values, context: Context) -> list[Example]:
    documents = packed_documents(values, context.encoder.tokenizer.info.vocab_size)
    return [
        Example((Text(tokens, rendered=True),), tokens.ids, places=places)
        for tokens, places in documents
    ]


def _completion(values: Values, context: Context) -> list[Example]:
    if "segments" in values:
        return _segments(values)
    if is_conversational(values):
        return _chat(values, context)
    text = conversations.answered(conversations.prompt_text(values), string(values, "completion"))
    if context.trains_prompts:
        text = text._replace(spans=[(0, len(text.text))])
    return [with_images(Example((text,), text.text), images.listed(values), context)]


def _segments(values: Values) -> list[Example]:
    """Join Axolotl's segments, which spell their special tokens themselves."""
    segments, whole, spans = from_json_text(values["segments"]), "", []
    for segment in segments if isinstance(segments, list) else [segments]:
        is_target = flag_of(segment.get("label")) if isinstance(segment, dict) else None
        if is_target is None or not isinstance(segment.get("text"), str):
            message = f"a segment is a text and a label of true or false, not {segment!r:.60}"
            raise RecordError(message, "bad segment")
        if is_target and segment["text"]:
            spans.append((len(whole), len(whole) + len(segment["text"])))
        whole += segment["text"]
    return [Example((Text(whole, spans, rendered=True),), whole)]


def _caption(values: Values, context: Context) -> list[Example]:
    pair = {"prompt": "", "completion": string(values, "text"), "image": values["image"]}
    if context.images:
        pair = conversations.with_image_tags(pair, context.images.token)
    return _completion(pair, context)


def _chat(values: Values, context: Context) -> list[Example]:
    turns, given = conversations.record_turns(values, context)
    return conversations.chat_examples(turns, given, values, context)


def _classification(values: Values, context: Context) -> list[Example]:
    if "ids" in values:
        unlabelled = {role: value for role, value in values.items() if role != "label"}
        tokens = tokenized(unlabelled, context.encoder.tokenizer.info.vocab_size)
        label = context.classes.number(values["label"])
        return [Example((Text(tokens, rendered=True),), tokens.ids, label)]
    texts = [string(values, "text")]
    if "pair" in values:
        texts.append(string(values, "pair"))
    if "context" in values or "options" in values:
        texts[0] = conversations.paragraphs(conversations.context_text(values), texts[0])
        texts[-1] = conversations.paragraphs(texts[-1], conversations.options_text(values))
    return [Example(tuple(map(Text, texts)), texts, context.classes.number(values["label"]))]


def _seq2seq(values: Values, context: Context) -> list[Example]:
    texts = [conversations.question(values), string(values, "completion")]
    if not texts[1]:
        raise Dropped("the target is empty", "empty completion")
    return [Example(tuple(map(Text, texts)), texts)]


def _prompt(values: Values, context: Context) -> list[Example]:
    if is_conversational(values):
        return conversations.prompt_examples(values, context)
    text = conversations.prompt_text(values)
    if not conversations.question(values).strip():
        raise Dropped("the prompt is empty", "empty prompt")
    return [with_images(Example((Text(text, []),), text), images.listed(values), context)]


def _unpaired(values: Values, context: Context) -> list[Example]:
    verdict = verdict_of(values["verdict"])
    if verdict is None:
        message = f"the verdict must be true, false, 1 or 0, not {values['verdict']!r:.60}"
        raise RecordError(message, "bad label")
    if is_conversational(values):
        turns, given = conversations.record_turns(values, context)
        given = max(given, conversations.last_reply_start(turns))  # the verdict is on that reply
        examples = conversations.chat_examples(turns, given, values, context)
    else:
        examples = _completion(values, context)
    return [example._replace(label=int(verdict)) for example in examples]


def _pair_examples(values: Values, context: Context) -> list[Example]:
    if is_conversational(values):
        return [_chat_pair(values, context)]
    answers = [string(values, side) for side in _SIDES]
    prompt = conversations.prompt_text(values)
    if not prompt:  # each side holds the prompt, up to where they part
        shared = os.path.commonprefix([answer[:-1] for answer in answers])
        prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]
        answers = [answer[len(prompt) :] for answer in answers]
    texts = tuple(conversations.answered(prompt, answer) for answer in answers)
    return [with_images(Example(texts, [prompt, *answers]), images.listed(values), context)]


def _chat_pair(values: Values, context: Context) -> Example:
    sides = _conversations(values, context)
    if context.images and images.listed(values, sides[0]) != images.listed(values, sides[1]):
        raise RecordError("its two sides have different images", "tags and images differ")
    earlier = [chat.without_annotations(turns[:-1]) for turns in sides]
    same = [a == b for a, b in zip(*earlier, strict=False)]
    given = [*same, False].index(False)
    [chosen] = conversations.chat_examples(sides[0], given, values, context, "side")
    [rejected] = conversations.chat_examples(sides[1], given, values, context, "side")
    texts, content = chosen.texts + rejected.texts, [chosen.content, rejected.content]
    return Example(texts, content, images=chosen.images, slots=chosen.slots)


def _conversations(values: Values, context: Context) -> list[list[Message]]:
    """Return each side as a whole conversation."""
    prompt = conversations.prompt_turns(values, context)
    replies = [_side(values, side, bool(prompt), context) for side in _SIDES]
    whole = [reply for reply in replies if conversations.opens_a_conversation(reply)]
    if len(whole) == 1 and not isinstance(values.get("prompt"), list):
        # The other side is only a reply, which stands in for this one's last.
        asked = whole[0][: conversations.last_reply_start(whole[0])]
        replies = [reply if reply is whole[0] else asked + reply for reply in replies]
    return [conversations.joined_turns(prompt, reply, values, context)[0] for reply in replies]


def _side(values: Values, side: str, has_prompt: bool, context: Context) -> list[Message]:
    text = values[side]
    if text == "" and not has_prompt:
        raise Dropped("the completion is empty", "empty completion")
    if isinstance(text, str):
        transcript = conversations.transcript_turns(text)
        if transcript:
            return chat.normalize(transcript)
        if not has_prompt and all(isinstance(values[one], str) for one in _SIDES):
            raise RecordError(
                "the pair has no prompt, and its sides are not `Human:` and `Assistant:` "
                "transcripts; name the prompt with --prompt-column, or pass --no-as-chat",
                "no prompt",
            )
    return conversations.reply_turns(values, side, context)


class Builder(NamedTuple):
    """One task: how its examples are made, and all that the rest of `prepare` asks about it."""

    build: Callable[[Values, Context], list[Example]]
    layout: str
    all_targets: bool = False  # unless the records have a mask, so documents may be split
    may_chat: bool = False  # its records go through the chat template if they hold turns
    always_chat: bool = False
    takes_images: bool = False
    adds_eos: bool = True
    class_names: tuple[str, ...] = ()  # where the task itself fixes them

    def examples(self, values: Values, context: Context) -> list[Example]:
        if context.images:
            values = conversations.with_image_tags(values, context.images.token)
        examples = self.build(values, context)
        texts, encoder = examples[0].texts, context.encoder
        may_spell_ends = context.single_bos_eos and not texts[0].rendered
        if may_spell_ends and any(encoder.holds_control(text.text) for text in texts):
            bare = (without_bos_eos(text, encoder.tokenizer, self.adds_eos) for text in texts)
            examples[0] = examples[0]._replace(texts=tuple(bare))
        if "notes" in values:
            examples[0] = examples[0]._replace(notes=examples[0].notes + values["notes"])
        return examples


BUILDERS = {
    "text": Builder(_text, "text", all_targets=True),
    "tokens": Builder(_tokens, "text", all_targets=True),
    "completion": Builder(_completion, "text", may_chat=True, takes_images=True),
    "caption": Builder(_caption, "text", takes_images=True),
    "chat": Builder(_chat, "text", may_chat=True, always_chat=True, takes_images=True),
    "preference": Builder(_pair_examples, "preference", may_chat=True, takes_images=True),
    "classification": Builder(_classification, "classification", adds_eos=False),
    "seq2seq": Builder(_seq2seq, "seq2seq", adds_eos=False),
    "prompt": Builder(_prompt, "prompt", may_chat=True, takes_images=True, adds_eos=False),
    "unpaired": Builder(
        _unpaired,
        "unpaired",
        may_chat=True,
        takes_images=True,
        class_names=("undesirable", "desirable"),
    ),
}
