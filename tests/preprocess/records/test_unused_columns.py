"""Every column of every record is used, is plain metadata and named, or stops the run."""

import json
import re
import shlex

import pytest
from made import documents, store_of, summary, targets

import h5store

ASKED = {"role": "user", "content": "Q?"}
CHAT = {"messages": [ASKED, {"role": "assistant", "content": "Yes"}]}
TWO_REPLIES = {"messages": [ASKED, {"role": "assistant", "content": "No"}, *CHAT["messages"]]}
QA = {"question": "Q?", "answer": "Yes"}
COMPLETION = {"prompt": "Q? ", "completion": "Yes"}
TEXT, IDS = {"text": "abc"}, {"input_ids": [65, 66, 67]}
PASSAGE = "It rained all day."
TOOL = {"name": "sky", "parameters": {"type": "object"}}
MOODY = (
    "{{ mood }}{% for d in documents or [] %}{{ d.text }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def text_of(store, row=-1):
    return store.decode(documents(store)[row])


def refusal(folder, records, **settings):
    with pytest.raises(h5store.Error) as raised:
        store_of(folder, records, seq_len=256, **settings)
    return str(raised.value)


def advised(message, flag):
    """Return the setting that a message spells out for a flag."""
    value = re.findall(rf"--{flag} (\S+?)[.,;]?(?:\s|$)", message)[0]
    return {flag.replace("-", "_"): value}


def ready_line(message):
    """Return the settings on the last line of a message, as a shell would pass them."""
    flag, meanings, *more = shlex.split(message.splitlines()[-1])
    assert flag == "--key-meanings" and more in ([], ["--as-chat"])
    return {"key_meanings": meanings, "as_chat": bool(more) or None}


DOUBTFUL = [
    (QA, {"excerpt": PASSAGE}),
    (QA, {"transcript": "so then we went down to the river and back"}),
    (QA, {"report": "今天下了一整天的雨所以我们都没有出门"}),
    (QA, {"abstract": PASSAGE}),
    (QA, {"messages": TWO_REPLIES["messages"]}),
    (QA, {"starter_code": "def f(x):\n  pass"}),
    (QA, {"candidates": ["No", "Yes"]}),
    (QA | {"answer": "B"}, {"alternatives": ["brick", "pear"]}),
    (QA | {"answer": "B"}, {"sums": [12, 14]}),
    (QA | {"answer": 1}, {"picks": ["brick", "pear"]}),
    (QA, {"mc": "A) brick B) pear"}),
    (QA, {"answerA": "brick"}),
    (QA, {"table": {"rows": [["Cork", "high"]]}}),
    (QA, {"input": {"town": "Cork"}}),
    (QA, {"report": "आज बारिश हुई।"}),
    (TEXT, {"answer": 4}),
    (TEXT, {"final_answer": "Yes"}),
    (TEXT, {"sender": "human"}),
    (CHAT, {"sys": "Answer in French."}),
    (TEXT, {"reply": "Yes"}),
    (TEXT, {"target": "Yes"}),
    (TEXT, {"speaker": "user"}),
    (QA, {"labels": [True, False]}),
    (QA, {"meta": {"loss_weight": 0}}),
    (QA, {"meta": '{"train": false}'}),
    (QA, {"image_1": {"bytes": b"..".hex(), "path": None}}),
    (CHAT, {"use_for_sft": False}),
    (CHAT, {"flagged": True}),
    (CHAT, {"anything": "True"}),
    (CHAT, {"train": "no"}),
    (CHAT, {"feedback": "thumbs_down"}),
    (CHAT, {"meta": {"tools": [TOOL]}}),
    (CHAT, {"image_url": "https://example.com/photo?id=3"}),
    (CHAT, {"scan": "a.png"}),
    (TWO_REPLIES, {"mask": "0001"}),
    (TWO_REPLIES, {"loss_scale": "last_round"}),
    (TEXT, {"answer": "Yes"}),
    (TEXT, {"weight": 0.7}),
    (TEXT, {"messages": CHAT["messages"]}),
    ({"content": "abc"}, {"role": "user"}),
    (IDS, {"label_ids": [-100, 66, 67]}),
    ({"chosen": "Yes", "rejected": "No"}, {"post": PASSAGE}),
    (CHAT, {"sample_weight": 0.25}),
    (CHAT, {"train": False}),
    (CHAT, {"is_correct": False}),
    (CHAT, {"verdict": "bad"}),
    (CHAT, {"negative_response": "No"}),
    (CHAT, {"audios": ["a.wav"]}),
    (CHAT, {"video": "clip7"}),
    (CHAT, {"attachment": {"path": "a.mp3"}}),
    (CHAT, {"passage": "It rained all day."}),
    (CHAT, {"target_turns": [1]}),
    (CHAT, {"response_format": {"schema": {"properties": {"a": {"type": "string"}}}}}),
    (QA, {"speech": {"array": [0.1], "sampling_rate": 8000}}),
    (QA, {"choices": "['brick','pear']"}),
    (IDS, {"prompt_length": 2}),
    (IDS, {"doc_boundaries": [0, 2]}),
    (QA, {"loss_spans": [[0, 2]]}),
    (QA, {"rejected_response": "No"}),
    (QA, {"A": "brick", "B": "pear"}),
    (QA, {"tools": [TOOL]}),
    ({"text": "abc"}, {"lossMask": [0, 1, 1]}),
    ({"text": "abc"}, {"skip": True}),
    ({"text": "abc"}, {"audio": "a.flac"}),
    (IDS, {"response_mask": [0, 1, 1]}),
    (IDS, {"rejected_input_ids": [65, 68]}),
    (IDS | {"label": 1}, {"token_type_ids": [0, 1, 1]}),
]


@pytest.mark.parametrize(("record", "more"), DOUBTFUL)
def test_a_doubtful_column_stops_the_run_even_late_until_it_is_ignored(tmp_path, record, more):
    records = [record] * 70 + [record | more]
    message = refusal(tmp_path / "refused", records)
    assert "line 71: " in message and f" {next(iter(more))}" in message
    ignored = dict.fromkeys(more, "ignore")
    store = store_of(tmp_path / "s", records, seq_len=256, key_meanings=ignored)
    plain = store_of(tmp_path / "plain", [record] * 71, seq_len=256)
    assert store.fingerprint == plain.fingerprint
    assert len(summary(store)["notes"]) == len(more)


@pytest.mark.parametrize("before", [0, 70])
def test_a_verdict_stops_the_run_wherever_it_first_appears(tmp_path, before):
    records = [COMPLETION] * before + [COMPLETION | {"completion": "No", "label": False}]
    records.append(COMPLETION | {"label": True})
    message = refusal(tmp_path / "refused", records, on_error="skip", task="completion")
    assert "--on-error" not in message
    good = store_of(tmp_path / "good", records, **advised(message, "key-meanings"))
    assert {text_of(good, row) for row in range(before + 1)} == {"Q? Yes<eos>"}
    assert summary(good)["dropped"] == {"marked as not for training": 1}
    assert len(store_of(tmp_path / "all", records, ignore_keys="label")) == before + 2
    kto = advised(message, "task") | advised(message, "label-column")
    judged = store_of(tmp_path / "kto", records[before:], seq_len=None, **kto)
    assert [judged[row]["label"] for row in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        (TWO_REPLIES | {"turn_weights": [0, 1]}, [" Yes<eos>"]),
        (TWO_REPLIES | {"turn_mask": "[0 0 0 1]"}, [" Yes<eos>"]),
        (TWO_REPLIES | {"mask": "0,1"}, [" Yes<eos>"]),
        (TWO_REPLIES | {"golden": [False, True]}, [" Yes<eos>"]),
        (TWO_REPLIES | {"extra": {"id": 1, "loss_mask": [0, 1]}}, [" Yes<eos>"]),
        (IDS | {"is_answer": [0, 0, 1]}, ["C"]),
        (IDS | {"prompt_mask": [1, 1, 0]}, ["C"]),
    ],
)
def test_a_mask_is_honoured_once_its_meaning_is_given(tmp_path, record, wanted):
    meaning = ready_line(refusal(tmp_path / "refused", [record]))
    assert targets(store_of(tmp_path / "s", [record], seq_len=256, **meaning), 0) == wanted


@pytest.mark.parametrize(
    ("record", "settings", "shown"),
    [
        ({"Question": "Fruit?", "A": "brick", "B": "pear", "Answer": "B"}, {}, "A. brick\nB. pear"),
        (QA | {"choices": ["brick", "pear"]}, {}, "### Input:\nA. brick\nB. pear"),
        (QA | {"choices": {"label": ["1", "2"], "text": ["x", "y"]}}, {}, "1. x\n2. y"),
        (CHAT | {"options": ["brick", "pear"]}, {}, "User: Q?\n\nA. brick\nB. pear\n"),
        (CHAT | {"context": "It rained all day."}, {}, "User: It rained all day.\n\nQ?"),
        (QA | {"article": "It rained."}, {}, "### Input:\nIt rained."),
        (QA | {"documents": ["It rained.", "It hailed."]}, {}, "It rained.\n\nIt hailed."),
        (QA | {"instruction": "Answer in one word."}, {}, "### Input:\nQ?"),
        (COMPLETION | {"input": "7"}, {}, "7\n\nQ? Yes"),
        (CHAT | {"available_tools": [TOOL]}, {}, '"sky"'),
        (QA | {"tools": [TOOL]}, {}, '"sky"'),
        (CHAT | {"sys_prompt": "Be very brief."}, {}, "System: Be very brief."),
        (CHAT | {"mood": "calm"}, {"chat_template": MOODY}, "calmuser"),
        (CHAT | {"template_args": {"mood": "calm"}}, {"chat_template": MOODY}, "calmuser"),
        (CHAT | {"docs": [{"text": "It rained."}]}, {"chat_template": MOODY}, "rained.user"),
    ],
)
def test_content_reaches_the_prompt_once_its_meaning_is_given(tmp_path, record, settings, shown):
    message = refusal(tmp_path / "refused", [record], **settings)
    settings = settings | ready_line(message)
    assert shown in text_of(store_of(tmp_path / "s", [record], seq_len=256, **settings))


def test_the_number_of_an_option_is_not_guessed(tmp_path):
    record = QA | {"choices": ["brick", "pear"], "answer": 1}
    assert "from 0 or from 1" in refusal(tmp_path / "s", [record], key_meanings="choices=options")


@pytest.mark.parametrize("name", ["reasoning", "thinking", "rationale", "Complex_CoT"])
def test_the_ready_line_never_puts_reasoning_in_the_prompt(tmp_path, name):
    records = [QA | {name: PASSAGE}]
    settings = ready_line(refusal(tmp_path / "refused", records))
    store = store_of(tmp_path / "s", records, seq_len=96, **settings)
    assert targets(store, 0) == [f" <think>\n{PASSAGE}\n</think>\n\nYes<eos>"]
    assert refusal(tmp_path / "chat", [CHAT | {name: PASSAGE}]).endswith(f"{name}=ignore")


def test_a_reasoning_column_joins_its_reply(tmp_path):
    store = store_of(
        tmp_path / "s", [QA | {"cot": "Hm."}], seq_len=96, key_meanings="cot=reasoning"
    )
    assert targets(store, 0) == [" <think>\nHm.\n</think>\n\nYes<eos>"]


@pytest.mark.parametrize(
    ("record", "more"),
    [
        (CHAT, {"id": 7, "url": "https://example.com/a", "score": 0.3, "date": "2020-01-02"}),
        (CHAT, {"weight": 1, "train": 1, "skip": 0, "is_correct": 1, "loss": 2.31}),
        (CHAT, {"topic": "Computer Science and Engineering", "by": "José García, Acme"}),
        (CHAT, {"seen": "Jan 5, 2020 10:00 UTC", "tags": ["math", "easy"], "mask": "User"}),
        (CHAT, {"parallel_tool_calls": False, "avatarUrl": "https://example.com/a.png"}),
        (TEXT, {"title": "Why did it rain?", "is_english": True, "image": "a.png"}),
        ({"question": "Is it?", "answer": "no"}, {"label": "no", "a": 12, "b": 3}),
        (CHAT, {"split": "train", "training_set": "v2", "context": "support", "audios": []}),
        (CHAT, {"site": "Yahoo!", "score": "#DIV/0!"}),
        (CHAT, {"question": "Q?", "video_id": "x"}),
        (CHAT, {"tools_used": ["sky"], "source": "talk.mp4", "label": "math"}),
        (QA, {"text": "Below is a task. Q? Yes", "molecular_weight": 180.2, "solution": "Long."}),
        (QA, {"answer_start": 4, "prompt_length": 2, "audio_duration": 1.5}),
        ({"question": "x or y?", "answer": "x"}, {"options": ["x", "y"]}),
        ({"text": "abc"}, {"context": "It rained all day.", "weight": "3 kg", "Text": "other"}),
        (IDS, {"token_type_ids": [0, 0, 0], "special_tokens_mask": [1, 0, 0], "length": 3}),
    ],
)
def test_metadata_is_accepted_and_named(tmp_path, record, more):
    store = store_of(tmp_path / "s", [record | more], seq_len=64)
    assert store.fingerprint == store_of(tmp_path / "plain", [record], seq_len=64).fingerprint
    assert summary(store)["recognised"].endswith(f"not used: {', '.join(more)})")


def test_metadata_that_first_appears_late_is_named(tmp_path):
    store = store_of(tmp_path / "s", ["a"] * 70 + [{"text": "b", "Licence": "MIT"}] * 2)
    assert summary(store)["notes"] == {"the column Licence was not used": 2}


def test_a_mask_within_metadata_can_be_ignored(tmp_path):
    record = TWO_REPLIES | {"extra": {"loss_mask": [0, 1]}}
    store = store_of(tmp_path / "s", [record], seq_len=96, ignore_keys="extra.loss_mask")
    assert len(targets(store, 0)) == 2


def test_a_kept_column_is_accounted_for(tmp_path):
    records = [CHAT | {"weight": 0.25}]
    kept = advised(refusal(tmp_path / "refused", records), "keep-columns")
    assert store_of(tmp_path / "s", records, seq_len=None, **kept)[0]["weight"] == 0.25


def test_a_rejected_side_of_another_name_can_be_named(tmp_path):
    record = COMPLETION | {"negative_response": "No"}
    rejected = advised(refusal(tmp_path / "refused", [record]), "rejected-column")
    store = store_of(tmp_path / "s", [record], chosen_column="completion", **rejected)
    assert targets(store, 0, "rejected_") == ["No<eos>"]


def test_documents_that_the_template_drops_can_go_in_the_prompt(tmp_path):
    record = CHAT | {"documents": [{"text": "It rained."}]}
    meaning = advised(refusal(tmp_path / "refused", [record]), "key-meanings")
    assert "It rained." in text_of(store_of(tmp_path / "s", [record], seq_len=96, **meaning))


def test_one_side_of_pairs_can_be_chosen_by_a_flag(tmp_path):
    record = {"prompt": "Q?", "chosen": CHAT["messages"], "rejected": TWO_REPLIES["messages"][:2]}
    flags = {"messages_column": "chosen", "ignore_keys": "rejected"}
    store = store_of(tmp_path / "s", [record], seq_len=64, **flags)
    assert targets(store, 0) == [" Yes<eos>"]


def test_the_prompt_of_a_pair_is_not_lost(tmp_path):
    record = {"asked": [ASKED], "chosen": "Yes", "rejected": "No"}
    column = advised(refusal(tmp_path / "refused", [record]), "prompt-column")
    store = store_of(tmp_path / "s", [record], seq_len=64, **column)
    assert store.decode(store[0]["chosen_input_ids"][:8]) == "User: Q?"


def test_records_with_recordings_can_be_skipped(tmp_path):
    store = store_of(tmp_path / "s", [CHAT | {"audio": "a.wav"}, CHAT], seq_len=64, on_error="skip")
    assert (len(store), summary(store)["dropped"]) == (1, {"audio or video": 1})


def test_the_advice_for_unknown_columns_shows_paths_that_work(tmp_path):
    record = {"question": "Q?", "answers": {"text": ["Yes"], "start": [0]}}
    assert "answers.text.0" in refusal(tmp_path / "refused", [record])
    store = store_of(tmp_path / "s", [record], seq_len=64, completion_column="answers.text.0")
    assert targets(store, 0) == ["Yes<eos>"]
    assert summary(store)["recognised"].endswith("not used: answers.start)")


def test_the_advice_for_unknown_columns_covers_pairs_with_classes(tmp_path):
    record = {"Quality": 1, "#1 String": "a", "#2 String": "b"}
    message = refusal(tmp_path / "refused", [record])
    assert all(f"--{role}-column" in message for role in ("text", "pair", "label"))
    columns = {"text_column": "#1 String", "pair_column": "#2 String", "label_column": "Quality"}
    row = store_of(tmp_path / "s", [record], **columns)[0]
    assert (row["input_ids"][:2].tolist(), row["label"]) == ([97, 98], 1)


def test_a_tree_of_replies_is_sent_to_a_record_function(tmp_path):
    record = {"prompt": {"text": "Q?", "replies": [{"text": "Yes"}, {"text": "Sure"}]}}
    message = refusal(tmp_path / "refused", [record])
    assert re.findall(r"--[\w-]+", message) == ["--record-fn"]

    def branches(tree):
        answers = [{"role": "assistant", "content": r["text"]} for r in tree["prompt"]["replies"]]
        return [{"messages": [ASKED, answer]} for answer in answers]

    store = store_of(tmp_path / "s", [record], seq_len=64, record_fn=branches)
    assert [targets(store, row) for row in (0, 1)] == [[" Yes<eos>"], [" Sure<eos>"]]


def test_ids_with_no_target_are_not_blamed_on_the_row_length(tmp_path):
    message = refusal(tmp_path / "s", [IDS | {"labels": [-100] * 3}])
    assert "none of its tokens is a target" in message and "--seq-len" not in message
    assert len(store_of(tmp_path / "t", [IDS | {"labels": [-100] * 3}], ignore_keys="labels")) == 1


@pytest.mark.parametrize(
    ("record", "more"),
    [
        (QA, {"input": "7"}),
        (QA, {"context": PASSAGE}),
        (QA | {"input": "7"}, {"context": PASSAGE}),
        (QA, {"history": [["Hi.", "Hello."]]}),
        ({"prompt": "Q?", "completion": "Yes"}, {"context": PASSAGE}),
        ({"prompt": "Q?", "completion": "Yes"}, {"context": "support"}),
        ({"prompt": "Q?", "chosen": "Yes", "rejected": "No"}, {"input": "7"}),
        (CHAT, {"functions": ["sky", "sea"]}),
        (IDS, {"labels": [-100, 66, 67]}),
    ],
)
def test_a_column_that_first_appears_late_is_read_as_if_it_came_first(tmp_path, record, more):
    settings = {"seq_len": 128, "packing": "none"}
    late = store_of(tmp_path / "late", [record] * 64 + [record | more], **settings)
    first = store_of(tmp_path / "first", [record | more], **settings)
    for name, wanted in first[0].items():
        assert late[64][name].tolist() == wanted.tolist()


def test_one_line_of_flags_settles_all_columns_at_once(tmp_path):
    records = [
        QA | {"the excerpt": PASSAGE, "flagged": False, "note": "Seen by us.", "is_new": True},
        QA | {"flagged": True},
        QA | {"use_for_sft": False},
    ]
    message = refusal(tmp_path / "refused", records, key_meanings="note=ignore")
    store = store_of(tmp_path / "s", records, seq_len=96, **ready_line(message))
    assert len(store) == 1
    assert PASSAGE in text_of(store) and "Seen" not in text_of(store)


def test_turns_that_first_appear_late_get_advice_that_works(tmp_path):
    records = [QA] * 64 + [QA | {"input": TWO_REPLIES["messages"][:2]}]
    assert re.search("line 65: .* --as-chat", refusal(tmp_path / "refused", records))
    store = store_of(tmp_path / "s", records, seq_len=64, as_chat=True)
    assert targets(store, 64) == [" Yes<eos>"]


def test_a_meaning_for_a_key_that_no_record_has_is_refused(tmp_path):
    records = [QA | {"shelf": 1}] * 70 + [QA | {"shelves": 0}]
    message = refusal(tmp_path / "refused", records, key_meanings="shlef=train")
    assert "which no record has (did you mean shelf?)" in message
    assert len(store_of(tmp_path / "s", records, seq_len=64, key_meanings="shelves=train")) == 70


def test_turns_written_in_a_text_column_are_not_trained_on_as_text(tmp_path):
    store = store_of(tmp_path / "s", [json.dumps(CHAT["messages"])], seq_len=64)
    assert targets(store, 0) == [" Yes<eos>"]
    printed = [str(CHAT["messages"])]
    assert "--task text" in refusal(tmp_path / "refused", printed)
    assert text_of(store_of(tmp_path / "t", printed, seq_len=96, task="text")).startswith("[{'")


def test_options_with_their_letters_reach_the_prompt_by_the_ready_line(tmp_path):
    options = {"text": ["brick", "pear"], "label": ["A", "B"]}
    records = [{"question": "Q?", "alts": options, "answer": "B"}]
    settings = ready_line(refusal(tmp_path / "refused", records))
    store = store_of(tmp_path / "s", records, seq_len=256, **settings)
    assert "A. brick\nB. pear\n" in text_of(store)


@pytest.mark.parametrize(("record", "role"), [(CHAT, "messages"), (TEXT, "text")])
def test_records_that_were_encoded_twice_are_not_trained_on_as_json(tmp_path, record, role):
    twice = [{"text": json.dumps(record)}]
    assert f"such as text.{role}," in refusal(tmp_path / "refused", twice)
    store = store_of(tmp_path / "s", twice, seq_len=64, **{f"{role}_column": f"text.{role}"})
    assert store.fingerprint == store_of(tmp_path / "once", [record], seq_len=64).fingerprint


def of_splits(record, name, *splits):
    outer, _, inner = name.partition(".")
    return [record | {outer: {inner: split} if inner else split} for split in splits]


@pytest.mark.parametrize(
    ("record", "name", "first", "last"),
    [
        (TEXT, "split", "train", "test"),
        (TEXT, "meta.partition", "dev", "Train"),
        (CHAT, "data_split", "train_sft", "test_sft"),
        (IDS, "Split", None, "validation"),
    ],
)
def test_held_out_records_are_not_mixed_with_training_records(tmp_path, record, name, first, last):
    records = of_splits(record, name, *[first] * 300, last)
    settings = {"chat_template": "plain"} if record is CHAT else {}
    message = refusal(tmp_path / "mixed", records, on_error="skip", **settings)
    assert f"line 301: its {name} is {last!r}" in message
    for flag in ("keep-columns", "ignore-keys"):
        store = store_of(
            tmp_path / flag, records, seq_len=None, **settings, **advised(message, flag)
        )
        assert len(store) == 301


@pytest.mark.parametrize("splits", [("test", "test"), ("val", "test"), ("train", "news", None)])
def test_records_of_one_side_need_no_flag(tmp_path, splits):
    store = store_of(tmp_path / "store", of_splits(TEXT, "split", *splits), seq_len=None)
    assert len(store) == len(splits)
