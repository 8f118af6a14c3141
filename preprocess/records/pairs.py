"""Preference pairs: a chosen and a rejected reply to one prompt."""

import os
from typing import Any

from h5store.errors import RecordError
from h5store.preprocess import chat
from h5store.preprocess.chat.turns import Message
from h5store.preprocess.records import conversations, images, prompts
from h5store.preprocess.records.cells import (
    Values,
    flag_of,
    from_json_text,
    is_conversational,
    string,
    value_at,
)
from h5store.preprocess.records.examples import Context, Dropped, Example, with_images
from h5store.preprocess.tokenize.encoding import Text

_SIDES = ("chosen", "rejected")


def pair_examples(values: Values, context: Context) -> list[Example]:
    if is_conversational(values):
        return [_chat_pair(prompts.with_image_tags(values, context, rendered=True), context)]
    values = prompts.with_image_tags(values, context, rendered=False)
    answers = [string(values, side) for side in _SIDES]
    prompt = prompts.prompt_text(values)
    if not prompt:  # each side holds the prompt, up to where they part
        shared = os.path.commonprefix([answer[:-1] for answer in answers])
        prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]
        answers = [answer[len(prompt) :] for answer in answers]
    texts = tuple(prompts.answered(prompt, answer) for answer in answers)
    given = images.listed(values.get("image"), [])
    return [with_images(Example(texts, [prompt, *answers]), given, context)]


def _chat_pair(values: Values, context: Context) -> Example:
    chosen, rejected = _conversations(values, context)
    shown = images.listed(values.get("image"), chosen)
    if shown != images.listed(values.get("image"), rejected):
        raise RecordError("its two sides have different images", "tags and images differ")
    earlier = [chat.without_annotations(turns[:-1]) for turns in (chosen, rejected)]
    same = [a == b for a, b in zip(*earlier, strict=False)]
    given = [*same, False].index(False)
    texts: list[Text] = []
    sides = [conversations.with_image_parts(turns, context) for turns in (chosen, rejected)]
    for turns in sides:
        template, marked, extras = conversations.template_inputs(turns, given, values, context)
        texts.append(Text(*template.render(marked, extras), rendered=True))
    content = list(map(chat.without_annotations, sides))
    return with_images(Example(tuple(texts), content), shown, context)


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


def scored_replies(value: Any) -> list[Any] | None:
    """Return the chosen and the rejected reply from Gemini's `completions`, if it is that."""
    replies = from_json_text(value)
    if not isinstance(replies, list) or len(replies) != 2:
        return None
    by_score = {flag_of(value_at(one, "score")): value_at(one, "completion") for one in replies}
    if not by_score.get(True) or not by_score.get(False):
        return None
    return [by_score[True], by_score[False]]


def candidate_replies(value: Any) -> list[Any] | None:
    """Return the chosen and the rejected reply from the last of Bedrock's turns, if it has them."""
    candidates = value_at(value, "-1.candidates")
    if not isinstance(candidates, list) or len(candidates) != 2:
        return None
    by_label = {str(value_at(one, "preferenceLabel")): one for one in candidates}
    if by_label.keys() != {"preferred", "non-preferred"}:
        return None
    contents = [by_label[label].get("content") for label in ("preferred", "non-preferred")]
    return [{"role": "assistant", "content": content} for content in contents]


def from_scored_replies(values: Values) -> None:
    replies = scored_replies(values.pop("replies"))
    if replies is None:
        raise RecordError("its completions must be two, with the scores 1 and 0", "not a pair")
    values["chosen"], values["rejected"] = replies


def from_candidates(values: Values) -> None:
    turns = from_json_text(values.pop("replies"))
    replies = candidate_replies(turns)
    if replies is None:
        message = "its last turn must have a preferred and a non-preferred candidate"
        raise RecordError(message, "not a pair")
    values["prompt"], (values["chosen"], values["rejected"]) = turns[:-1], replies
