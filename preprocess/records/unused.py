"""Tell plain metadata from an unused column that may decide what a model learns.

In a supervised task, that goes by values: prose, turns or options that the prompt lacks, a bool, a
mask or a file. Numbers, ids, dates, URLs and short labels are metadata, and beside plain text so is
all else. `_NAMES` lists the few columns that only their names give away.
"""

import functools
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from h5store.errors import RecordError
from h5store.file_names import HELD_OUT, TRAINING, words_of
from h5store.preprocess import keys
from h5store.preprocess.keys import KeyRules, texts_in
from h5store.preprocess.records import cells
from h5store.preprocess.records.cells import Values, flag_of, flags_of
from h5store.preprocess.records.presets import MESSAGES, VERDICTS
from h5store.preprocess.records.pretokenized import MASK_ROLES

_PLAIN_TASKS = ("text", "caption")
_DEEPEST = 4  # keys within objects
_IMAGE = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?)$", re.IGNORECASE)
_RECORDING = re.compile(r"\.(wav|mp3|flac|ogg|opus|m4a|aac|mp4|avi|mov|mkv|webm)$", re.IGNORECASE)
_TOOL_KEYS = ("parameters", "input_schema", "function")
# Most metadata: an id, a date or a URL, or a label of a few words. No file, bool or sentence.
_PLAIN = re.compile(r"(?ai)(?!true|false)([\w:+-]+|https?://\S+\w|[a-z][\w-]*( [\w-]+){1,3})")
# Settings of an API's request, and by-products of a tokenizer.
_HARMLESS = re.compile(
    "parallel_tool_calls|stream|store|enable_thinking|(special_tokens|attention)_mask"
).fullmatch
_SAYS_SKIP = r"skip|ignored?|excluded?|masked"
_SAYS_TRAIN = r"train(ing|able)?|keep|sft"
_SAYS_BAD = r"bad|wrong|incorrect|rejected|flagged|drop"
_SAYS_GOOD = r"label|kto_tag|verdict|feedback|good|correct|valid|approved|accepted|passed"
_SAYS_REASONING = r"(reasoning|think(ing)?|thoughts?|rationale|cot)(_(content|trace|process))?$"
_NAMES_A_SPLIT = re.compile(r"((.*_)?(split|partition)|(sub|data_?)?set|fold)(_name|_type)?")
_NAMES_A_REPLY = re.compile(
    "answer|solution|response|output|completion|chosen|rejected|truth|reward|explanation"
    f"|generations?$|{_SAYS_REASONING}"
).search


class Doubt(NamedTuple):
    """An unused column that stops the run."""

    name: str
    holds: str  # in a few words
    meaning: str = "ignore"  # the likeliest, for --key-meanings
    advice: str = ""  # another way to settle it
    needs_template: bool = False


class Column(NamedTuple):
    """An unused column in one record."""

    name: str
    value: object  # with any JSON text parsed
    used: Values
    task: str

    @property
    def words(self) -> str:
        return _words_of(self.name)

    @property
    def is_plain(self) -> bool:
        """Whether the record is a text or its ids, of which every token is a target."""
        unmasked_ids = self.task == "tokens" and self.used.keys().isdisjoint(MASK_ROLES)
        return self.task in _PLAIN_TASKS or unmasked_ids

    @property
    def has_reply(self) -> bool:
        return not self.is_plain and self.task not in ("prompt", "classification")

    @property
    def takes_reasoning(self) -> bool:
        is_text = isinstance(self.value, str) and isinstance(self.used.get("completion"), str)
        return is_text and self.task != "seq2seq" and "reasoning" not in self.used

    def unless_repeated(self, doubt: Doubt) -> Doubt | None:
        """Return None if the used columns hold this one's text anyway, whatever its spaces."""
        texts = ["".join(text.split()) for text in texts_in(self.value)]
        used = [value for role, value in self.used.items() if role != "image"]
        whole = "".join("".join(texts_in(used)).split())
        if not isinstance(self.value, str):  # objects have titles and ids too
            longest = max(map(len, texts), default=0)
            texts = [text for text in texts if 2 * len(text) >= longest]
        return None if texts and all(text in whole for text in texts) else doubt


@functools.lru_cache(maxsize=4096)
def _words_of(name: str) -> str:
    """Return the last part of a dotted name, in snake case."""
    return keys.snake_case(name.rpartition(".")[2])


# By values


def _by_value(column: Column) -> Doubt | None:
    value: Any = column.value
    if hasattr(value, "tolist"):  # numpy's or torch's
        value = value.tolist()
    is_bool = isinstance(value, bool | str) and keys.folded(value) in ("true", "false")
    if is_bool and column.task != "prompt" and not column.is_plain:
        return _flag(column)
    if isinstance(value, int | float) or column.task in _PLAIN_TASKS:
        return None
    if "ids" in column.used:  # whole numbers that differ may be a mask, labels or boundaries
        are_whole = isinstance(value, list | tuple) and all(isinstance(n, int) for n in value)
        return _mask(column) if are_whole and len(set(value)) > 1 else None
    flags = flags_of(value)
    if flags and len(flags) > 1 and not all(flags) and column.has_reply:
        return _mask(column)
    return _media(column) or _content(column)


def _flag(column: Column) -> Doubt:
    words = column.words
    if re.search(rf"(^|_)({_SAYS_SKIP}|{_SAYS_BAD})$", words):
        return Doubt(column.name, "a flag that may leave records out", "skip")
    if words in VERDICTS and column.has_reply:
        advice = f"for KTO, pass --task unpaired --label-column {column.name}"
        return Doubt(column.name, "a verdict on the reply", "train", advice)
    says_yes = re.search(rf"(^|_)({_SAYS_TRAIN}|{_SAYS_GOOD})$", words)
    return Doubt(column.name, "a flag that may choose records", "train" if says_yes else "ignore")


def _mask(column: Column) -> Doubt | None:
    if keys.folded(column.value) == "user":  # NeMo's name for the turns that are no targets
        return None
    has_parts = "messages" in column.used or "ids" in column.used
    if flag_of(column.value) is not None or (has_parts and flags_of(column.value)):
        return Doubt(column.name, "a mask", "skip" if "prompt" in column.words else "train")
    advice = "to use it, turn it into a mask or segments with --record-fn"
    return Doubt(column.name, "what may choose the targets", advice=advice)


def _media(column: Column) -> Doubt | None:
    value = column.value
    first = value[0] if isinstance(value, list | tuple) else value
    if isinstance(first, dict) and "sampling_rate" in first:
        return _recording(column)
    path = first.get("path") if isinstance(first, dict) else first
    path = path if isinstance(path, str) and "://" not in path else ""
    if _RECORDING.search(path[-8:]) and not re.search("source|origin|id$", column.words):
        return _recording(column)
    return _image(column) if _IMAGE.search(path[-8:]) else None


def _content(column: Column) -> Doubt | None:
    """Notice tools, turns, options and prose."""
    name, value, used = column.name, column.value, column.used
    if column.task == "prompt" and _NAMES_A_REPLY(name.lower()):
        return None
    first = cells.from_json_text(value[0]) if isinstance(value, list | tuple) else value
    if isinstance(first, dict) and "name" in str(first) and first.keys() & _TOOL_KEYS:
        return column.unless_repeated(Doubt(name, "tools", "tools", needs_template=True))
    if isinstance(value, dict) and "properties" in value:
        return Doubt(name, "a schema that the reply may follow", "context")
    lacks_prompt = "chosen" in used and "prompt" not in used
    advice = f"if it is the prompt, pass --prompt-column {name}" if lacks_prompt else ""
    if cells.holds_turns(value):
        return column.unless_repeated(Doubt(name, "turns", advice=advice))
    if _is_among(used.get("completion"), value.get("text") if isinstance(value, dict) else value):
        return _options(column)
    if isinstance(value, dict):  # its keys are judged one by one
        return None
    is_a_table = isinstance(first, list) and any(texts_in(first))
    if not (is_a_table or any(map(keys.is_prose, texts_in(value)))) or _lays_out_the_record(column):
        return None
    meaning = "context"
    if re.match("sys|developer|instructions", column.words) and "system" not in used:
        meaning = "system"
    elif re.search("doc(ument)?s$", column.words) and cells.is_conversational(used):
        meaning = "documents"
    elif re.search(_SAYS_REASONING, name.lower()) and column.takes_reasoning:
        meaning = "reasoning"
    elif _NAMES_A_REPLY(name.lower()):  # in the prompt, it would give the reply away
        meaning = "ignore"
    return column.unless_repeated(Doubt(name, "text that the prompt lacks", meaning, advice))


def _is_among(reply: object, options: object) -> bool:
    """Say whether a reply is an item of a list, or the letter or the number of one."""
    if not isinstance(options, list) or len(options) < 2:
        return False
    if isinstance(reply, int):
        return reply in options or (isinstance(options[0], str) and 0 <= reply <= len(options))
    return isinstance(reply, str) and reply in (*options, *"ABCDEFGHIJ"[: len(options)])


def _lays_out_the_record(column: Column) -> bool:
    """Say whether a column is the same record, or its prompt, as another tool wrote it out."""
    asked = column.used.get("instruction", column.used.get("prompt"))
    reply = "" if column.words == "prompt" else column.used.get("completion")
    value = column.value
    if not (isinstance(value, str) and isinstance(asked, str) and isinstance(reply, str)):
        return False
    return column.words in ("prompt", "text") and asked.strip() in value and reply.strip() in value


# By names


def _weight(column: Column) -> Doubt | None:
    flags = flags_of(column.value) or flags_of([column.value])
    if flags:
        return None if all(flags) else _mask(column)
    if not re.fullmatch(r"[-+.\de]+|\[.*|last.*", str(column.value)):  # such as "3 kg"
        return None
    advice = f"to weigh the loss yourself, pass --keep-columns {column.name}"
    return Doubt(column.name, "a weight, which a mask cannot hold", advice=advice)


def _mark(column: Column) -> Doubt | None:
    """Notice a 0, a 1 or a word that says to leave the record out."""
    doubt = _flag(column)
    return doubt if cells.verdict_of(column.value) is (doubt.meaning == "skip") else None


def _verdict(column: Column) -> Doubt | None:
    is_the_reply = keys.folded(column.value) == keys.folded(column.used.get("completion", ""))
    if is_the_reply or not column.has_reply:
        return None
    if column.name in VERDICTS and "ids" not in column.used and flag_of(column.value):
        return _flag(column)  # before any work is done, since a later one will be 0
    return _mark(column)


def _prompt_length(column: Column) -> Doubt | None:
    ids = cells.from_json_text(column.used.get("ids"))
    if not column.is_plain or not isinstance(ids, list) or not str(column.value).isdecimal():
        return None
    return _mask(column) if 1 < int(str(column.value)) < len(ids) else None


def _rejected_side(column: Column) -> Doubt | None:
    if not column.has_reply or "rejected" in column.used or flag_of(column.value) is not None:
        return None
    advice = f"for pairs, pass --rejected-column {column.name} and --chosen-column"
    return Doubt(column.name, "the rejected side of a pair", advice=advice)


def _options(column: Column) -> Doubt | None:
    if column.is_plain or "ids" in column.used:
        return None
    is_one_option = not re.search("options|choices|endings|list", column.words)
    is_a_letter = re.fullmatch("[A-Ea-e]", str(column.used.get("completion")))
    if not (any(texts_in(column.value)) or isinstance(column.value, list) or is_a_letter):
        return None  # a sum's `a` and `b`, or a server's options
    meaning = "context" if isinstance(column.value, str) and not is_one_option else "options"
    return column.unless_repeated(Doubt(column.name, "answers to choose from", meaning))


def _input(column: Column) -> Doubt | None:
    if column.is_plain or "ids" in column.used:
        return None
    return column.unless_repeated(Doubt(column.name, "text that the prompt lacks", "context"))


def _reply_to_a_text(column: Column) -> Doubt | None:
    may_be_a_number = re.search("answer|solution", column.words)
    if column.task != "text" or not (may_be_a_number or any(texts_in(column.value))):
        return None
    if cells.holds_turns(column.value):
        advice = "to train on conversations, prepare them by themselves"
        return column.unless_repeated(Doubt(column.name, "turns", advice=advice))
    advice = f"if it is one, pass --prompt-column and --completion-column {column.name}"
    return column.unless_repeated(Doubt(column.name, "what may be a reply", advice=advice))


def _speaker(column: Column) -> Doubt | None:
    if column.task != "text" or keys.folded(column.value) not in ("user", "human", "assistant"):
        return None
    advice = "to train on replies alone, make each conversation one list of turns"
    return Doubt(column.name, "the speaker of a single turn", advice=advice)


def _variables(column: Column) -> Doubt | None:
    if column.is_plain or not isinstance(column.value, dict):
        return None
    return Doubt(column.name, "variables of a chat template", "variables", needs_template=True)


def _image(column: Column) -> Doubt | None:
    is_a_description = isinstance(column.value, str) and not re.search(r"/|\.\w+$", column.value)
    is_no_image = is_a_description or isinstance(column.value, int | float)
    if column.is_plain or "image" in column.used or is_no_image:
        return None
    return Doubt(column.name, "images", advice=f"to use them, pass --image-column {column.name}")


def _other_input(column: Column) -> Doubt | None:
    return Doubt(column.name, "an input of the model that a store cannot hold")


def _recording(column: Column) -> Doubt | None:
    if isinstance(column.value, int | float) or flag_of(column.value) is not None:
        return None
    raise RecordError(  # only some records may have one, so they can be skipped
        f"its column {column.name} holds audio or video, which a store cannot hold; to train on "
        f"the text alone, pass --ignore-keys {column.name}",
        "audio or video",
    )


Judge = Callable[[Column], Doubt | None]
_REPLY = r"(responses?|messages|outputs?|answers?|completions?)"

# The columns that values alone cannot tell from metadata, by their names in snake case.
_NAMES: dict[str, Judge] = {
    r"((sample|example|loss|token|turn|message)s?_)?weights?|loss_scale": _weight,
    r"(.*_)?(masks?|loss_spans?)|(target|train)_turns?(_.*)?": _mask,
    rf"((is|do|should|use_for)_)?({_SAYS_SKIP}|{_SAYS_TRAIN})": _mark,
    rf"(is_)?({_SAYS_BAD}|{_SAYS_GOOD})": _verdict,
    r"(num_)?(prompt|prefix|response|completion)_(len|length|tokens|start)": _prompt_length,
    rf"rejected|(rejected|negative|incorrect|wrong)_{_REPLY}": _rejected_side,
    r"(.*_)?(options|choices)|endings|choice_list|(op)?[a-e]": _options,
    r"(opt|option|choice|ending)_[a-e\d]|answer_[a-e]": _options,
    r"inputs?": _input,
    r"completion|response|reply|solution|output|target": _reply_to_a_text,
    r"((final|gold|correct)_)?answers?": _reply_to_a_text,
    "|".join(MESSAGES): _reply_to_a_text,
    r"role|from|speaker|sender": _speaker,
    r"(.*_)?template_(kwargs|args|variables)": _variables,
    r"(.*_)?(image|img)s?(_(\d+|url|bytes))?": _image,
    r"pixel_values|input_features|(chosen|rejected)_images?": _other_input,
    r"(input_)?(audio|video)s?(_(path|file))?": _recording,
}


@functools.lru_cache(maxsize=4096)
def _judges_by_name(words: str) -> tuple[Judge, ...]:
    return tuple(judge for pattern, judge in _NAMES.items() if re.fullmatch(pattern, words))


@functools.lru_cache(maxsize=4096)
def is_metadata(name: str, task: str) -> bool:
    """Say whether a column is metadata whatever it holds, so that its values need no look."""
    words = _words_of(name)
    return bool(_HARMLESS(words)) or (task in _PLAIN_TASKS and not _judges_by_name(words))


def is_simple(name: str, value: object) -> bool:
    """Pass over most metadata in a few steps, since every unused value comes here."""
    is_short = type(value) in (int, float) or (type(value) is str and _PLAIN.fullmatch(value))
    return bool(is_short) and not _judges_by_name(_words_of(name))


def names_a_split(name: str) -> bool:
    return _NAMES_A_SPLIT.fullmatch(_words_of(name)) is not None


@functools.lru_cache(maxsize=4096)
def side_of(split: str) -> str:
    """Return "training" or "held-out", or nothing if a split's name says neither."""
    words = set(words_of(split))
    return "training" if words & TRAINING else "held-out" if words & HELD_OUT else ""


def first_sides(records: Iterable[Values]) -> dict[str, str]:
    """Return the first side that each column of splits names, also one inside an object."""
    sides: dict[str, str] = {}
    for record in records:
        for key, cell in record.items():
            for name, value in cells.leaves(key, cell):
                if isinstance(value, str) and names_a_split(name) and side_of(value):
                    sides.setdefault(keys.folded(name), side_of(value))
    return sides


def doubts_about(column: Column, rules: KeyRules) -> Iterator[Doubt]:
    """Yield what stops the run in an unused column, or in the keys of its object."""
    names = keys.folded(column.name), keys.folded(column.name.rpartition(".")[2])
    is_ignored = not rules.ignored.isdisjoint(names)
    if is_ignored or is_metadata(column.name, column.task) or keys.is_empty(column.value):
        return
    for judge in (*_judges_by_name(column.words), _by_value):
        doubt = judge(column)
        if doubt:
            yield doubt
            return
    if isinstance(column.value, dict) and column.name.count(".") < _DEEPEST:
        for key, value in column.value.items():
            inner = Column(
                f"{column.name}.{key}", cells.from_json_text(value), column.used, column.task
            )
            yield from doubts_about(inner, rules)


def explain(doubts: Iterable[Doubt], rules: KeyRules, are_chats: bool) -> str:
    """Return the error, which ends with one line of flags that settles every doubt."""
    by_name: dict[str, Doubt] = {}
    for doubt in doubts:
        by_name.setdefault(doubt.name, doubt)
    lines = ["unused columns may change what the model learns:"]
    for name, holds, _, advice, _ in by_name.values():
        lines.append(f"  {name} holds {holds}" + (f"; {advice}" if advice else ""))
    meanings = dict.fromkeys(sorted(rules.ignored), "ignore") | dict(rules.meanings)
    meanings |= {name: doubt.meaning for name, doubt in by_name.items()}
    pairs = ",".join(f"{name}={meaning}" for name, meaning in meanings.items())
    flags = f"--key-meanings {shlex.quote(pairs)}"
    if not are_chats and any(doubt.needs_template for doubt in by_name.values()):
        flags += " --as-chat"
    lines.append(
        "Say what each means: ignore leaves a column out, context puts it in the prompt, train "
        "keeps what it marks as true or 1, and skip drops that. The likeliest meanings are:"
    )
    return "\n".join([*lines, f"  {flags}"])
