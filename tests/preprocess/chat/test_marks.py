"""Marks on turns and parts are honoured, and keys that are not understood are accounted for."""

import re

import pytest
from made import store_of, targets, trl_templates

from h5store.errors import DataError, UsageError
from h5store.preprocess.chat import Template, normalize, without_annotations

EOS = "<eos>"
ASK = {"role": "user", "content": "Capital of Peru?"}
AGAIN = {"role": "user", "content": "Sure?"}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def ranges(*triples):
    return [{"begin_offset": a, "end_offset": b, "train": train} for a, b, train in triples]


def two_tries(**keys):
    return [ASK, reply("Cusco.", **keys), AGAIN, reply("Lima.")]


@pytest.fixture
def prepared(tmp_path):
    def prepare(turns, columns=(), **settings):
        record = {"messages": turns, **dict(columns)}
        return store_of(tmp_path / "s", [record], seq_len=256, overwrite=True, **settings)

    return prepare


def trained(store):
    return [run.replace(EOS, "$") for run in targets(store, 0)]


def advised(error):
    """Return the settings of each flag that a refusal names."""
    pairs = re.findall(r"--(key-meanings|ignore-keys) ([\w.=]*\w)", str(error.value))
    return [{flag.replace("-", "_"): value} for flag, value in pairs]


def stock(name, **options):
    source = (trl_templates() / f"{name}.jinja").read_text("utf-8")
    controls = re.findall(r"<\|\w+\|>", source)
    return Template(source, {"bos_token": "<s>", "eos_token": "</s>"}, controls, **options)


def spans(template, turns):
    rendered = template.render(normalize(turns))
    return [rendered.text[start:end] for start, end in rendered.spans]


@pytest.mark.parametrize(
    "key",
    ["weight", "train", "loss", "loss_mask", "lossMask", "trainable", "loss_weight", "loss_scale"],
)
def test_a_turn_that_is_marked_is_no_target(prepared, key):
    assert trained(prepared(two_tries(**{key: 0}))) == [" Lima.$"]
    assert trained(prepared(two_tries(**{key: True}))) == [" Cusco.$", " Lima.$"]


def test_masked_means_the_opposite_and_any_no_wins(prepared):
    assert trained(prepared(two_tries(masked=True, eot=True))) == [" Lima.$"]
    assert trained(prepared(two_tries(weight=1, train=False))) == [" Lima.$"]


@pytest.mark.parametrize("mask", [[0, 0, 0, 1], [False, True]])
def test_a_records_mask_covers_all_turns_or_the_replies(prepared, mask):
    assert trained(prepared(two_tries(), {"loss_mask": mask})) == [" Lima.$"]
    with pytest.raises(DataError, match="one value for each"):
        prepared(two_tries(), {"loss_mask": [*mask, 1]})


@pytest.mark.parametrize(
    "turn",
    [
        reply([text("Cusco. ", train=False), text("No, Lima.", train=True)]),
        reply([text("Cusco. ", weight=0), text("No, Lima.")]),
        reply([text("Cus", masked=True), text("co. ", loss=False), text("No, Lima.", train=None)]),
        reply("Cusco. No, Lima.", train_detail=ranges((0, 6, False), (7, 15, True))),
        reply("Cusco. No, Lima.", train_detail=ranges((7, 15, True))),
    ],
)
def test_only_the_marked_parts_of_a_reply_are_targets(prepared, turn):
    store = prepared([ASK, turn])
    assert trained(store) == ["No, Lima.$"]
    assert "Assistant: Cusco. No, Lima." in store.decode(store[0]["input_ids"])


def test_masked_text_keeps_its_place_beside_guards_reasoning_and_trimming(prepared):
    parts = [text(f"A{EOS} "), text("b ", train=False), text("C")]
    store = prepared([ASK, reply(parts)], special_as_text=True)
    assert trained(store) == [" A$ ", "C$"]
    padded = [text("\n wrong\n", train=False), text("\nright "), text("tail \n", train=False)]
    assert spans(stock("gemma"), [ASK, reply(padded)]) == ["\nright ", "<end_of_turn>"]
    inline = [text("<think>\nhm\n</think>", train=False), text("\n\nLima.")]
    thinker = reply([{"type": "thinking", "thinking": "hm", "train": False}, text("Lima.")])
    assert spans(stock("qwen3"), [ASK, reply(inline), AGAIN, thinker]) == [
        "Lima.<|im_end|>",
        "\n</think>\n\nLima.<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("turn", "complaint"),
    [
        (reply("Lima.", train_detail=ranges((0, 2, False), (2, 4, True))), "overlaps"),
        (reply("Lima.", train_detail=ranges((0, 9, True))), "outside"),
        (reply("Lima.", train_detail=[[0, 2]]), "must list begin_offset"),
        (reply("Hm.", tool_calls=[{"name": "f", "weight": 0}]), "tool call cannot be masked"),
        (reply([text("Lima.", train=False)]), "nothing to train on"),
        (reply("Lima.", value="Cusco."), "both content and value"),
    ],
)
def test_marks_that_cannot_be_followed_are_refused(prepared, turn, complaint):
    with pytest.raises(DataError, match=complaint):
        prepared([ASK, turn])


def test_a_users_turn_is_a_target_by_a_flag_and_not_by_a_weight(prepared):
    flagged = prepared([ASK | {"train": True}, reply("Lima.")])
    assert trained(flagged) == ["Capital of Peru?", " Lima.$"]
    weighted = prepared([ASK | {"weight": 1}, reply("Lima.", weight=1)])
    assert trained(weighted) == [" Lima.$"]


@pytest.mark.parametrize(
    "keys",
    [
        {"mask": 0},
        {"keep": False},
        {"is_correct": "no"},
        {"label": 0},
        {"meta": {"train": False}},
        {"approved": False},
    ],
)
def test_a_key_that_may_be_a_mark_stops_the_run_and_the_advice_works(prepared, keys):
    with pytest.raises(DataError, match=f"line 1: turn 2: the key '{next(iter(keys))}") as error:
        prepared(two_tries(**keys))
    means_train, means_skip, ignore = advised(error)
    assert trained(prepared(two_tries(**keys), **means_train)) == [" Lima.$"]
    for settings in (means_skip, ignore):
        assert trained(prepared(two_tries(**keys), **settings)) == [" Cusco.$", " Lima.$"]


def test_unknown_keys_of_parts_and_unknown_ranges_stop_the_run_too(prepared):
    in_part = reply([text("Cusco. ", learn=False), text("Lima.")])
    in_ranges = reply("Cusco. Lima.", pieces=ranges((7, 11, True)))
    for turn in (in_part, in_ranges):
        with pytest.raises(DataError, match="may say what to train on") as error:
            prepared([ASK, turn])
        assert trained(prepared([ASK, turn], **advised(error)[0])) == ["Lima.$"]


def test_a_fractional_weight_is_refused_and_the_advice_works(prepared):
    turns = [ASK, reply("Cusco.", weight=0), AGAIN, reply("Lima.", weight=0.5)]
    with pytest.raises(DataError, match=r"not 0\.5") as error:
        prepared(turns)
    above_zero, ignore = advised(error)
    assert trained(prepared(turns, **above_zero)) == [" Lima.$"]
    assert trained(prepared(turns, **ignore)) == [" Cusco.$", " Lima.$"]


def test_a_meaning_is_applied_once_when_a_prompt_and_a_reply_are_joined(tmp_path):
    answers = [reply("Cusco.", train=True), AGAIN, reply("Lima.", train=False)]
    record = {"system": "Be brief.", "prompt": [ASK], "completion": answers}
    store = store_of(tmp_path / "s", [record], seq_len=256, key_meanings="train=skip")
    assert trained(store) == [" Lima.$"]


def test_content_that_would_not_reach_the_model_is_refused_and_the_advice_works(prepared):
    turns = [ASK | {"passage": "Lima is."}, reply("Lima.")]
    with pytest.raises(DataError, match="'passage' may hold something") as error:
        prepared(turns)
    as_context, _, ignore = advised(error)
    for settings, start in ((as_context, "User: Lima is.\n\nCapital"), (ignore, "User: Capital")):
        store = prepared(turns, **settings)
        assert store.decode(store[0]["input_ids"]).startswith(start)

    turns = [ASK, reply("Lima.", rationale="Maps.")]
    with pytest.raises(DataError, match="'rationale'") as error:
        prepared(turns)
    assert trained(prepared(turns, **advised(error)[1])) == [" <think>\nMaps.\n</think>\n\nLima.$"]


@pytest.mark.parametrize(
    "keys",
    [
        {"snippets": ["Lima lies on the coast."]},
        {"材料": "利马是秘鲁的首都也是全国最大的城市和港口"},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Maps."}]},
    ],
)
def test_content_in_a_list_or_another_script_is_not_lost_either(prepared, keys):
    with pytest.raises(DataError, match=f"'{next(iter(keys))}' may hold something"):
        prepared([ASK, reply("Lima.", **keys)])


def test_content_that_the_template_reads_is_accepted(prepared):
    template = "{% for m in messages %}{{ m.role }}: {{ m.passage }}{{ m.content }}{{ eos_token }}"
    turns = [ASK | {"passage": "Lima is. "}, reply("Lima.")]
    store = prepared(turns, chat_template=template + "{% endfor %}")
    assert store.decode(store[0]["input_ids"]).startswith("user: Lima is. Capital")


@pytest.mark.parametrize(
    "turn",
    [
        ASK | {"audio": "a.wav"},
        ASK | {"video_url": "a.mp4"},
        ASK | {"content": [{"type": "input_audio", "input_audio": {}}, text(ASK["content"])]},
        ASK | {"content": [{"type": "file", "file": {"file_id": "f"}}, text(ASK["content"])]},
        ASK | {"content": [{"video": {"format": "mp4"}}, {"text": ASK["content"]}]},
        {"parts": [{"fileData": {"mimeType": "audio/wav"}}, {"text": ASK["content"]}]},
    ],
)
def test_other_media_are_refused_and_the_advice_works(prepared, turn):
    plain = prepared([ASK, reply("Lima.")]).fingerprint
    with pytest.raises(DataError, match="only text and images") as error:
        prepared([turn, reply("Lima.")])
    assert prepared([turn, reply("Lima.")], **advised(error)[0]).fingerprint == plain


def test_a_file_in_a_tools_result_is_refused(prepared):
    file = {"type": "document", "source": {"type": "base64", "data": "QQ=="}}
    result = {"role": "user", "content": [{"type": "tool_result", "content": [file]}]}
    with pytest.raises(DataError, match="only text and images"):
        prepared([ASK, reply("", tool_calls=[{"name": "f"}]), result, reply("Lima.")])


def test_metadata_changes_nothing(prepared):
    plain = prepared([ASK, reply("Lima.")]).fingerprint
    about = {"toxic": False, "language": "English", "score": 0.9, "train_id": 7, "audio": None}
    about |= {"input_text": ASK["content"]}
    store = prepared([ASK | about, reply([text("Lima.", cache_control={"type": "ephemeral"})])])
    assert store.fingerprint == plain


def test_prose_under_any_name_is_refused(prepared):
    turns = [ASK | {"blurb": "Lima has been the capital of Peru since 1535."}, reply("Lima.")]
    with pytest.raises(DataError, match="'blurb' may hold something"):
        prepared(turns)


def test_marks_that_change_no_target_do_not_move_a_record_between_splits():
    turns = [ASK | {"weight": 0}, reply([text("Lima.", id=3)], weight=1)]
    assert without_annotations(normalize(turns)) == [ASK, reply("Lima.")]


def test_train_on_chooses_the_last_reply_or_all_the_text(prepared):
    assert trained(prepared(two_tries(), train_on="assistant")) == [" Cusco.$", " Lima.$"]
    assert trained(prepared(two_tries(), train_on="last")) == [" Lima.$"]
    whole = prepared(two_tries(), train_on="all")[0]
    assert whole["loss_mask"][1 : whole["length"]].all()
    marked = [ASK, reply("Cusco.", weight=0), AGAIN | {"weight": 0}, reply("Lima.")]
    assert trained(prepared(marked, train_on="all"))[1:] == ["\nUser: ", "\nAssistant: Lima.$\n"]
    with pytest.raises(UsageError, match="--per-turn"):
        prepared(two_tries(), train_on="all", per_turn=True)


def test_a_masked_system_turn_stays_masked_inside_the_users_turn():
    turns = [{"role": "system", "content": "Secret.", "train": False}, ASK, reply("Lima.")]
    targets = "".join(spans(stock("gemma", train_on="all"), turns))
    assert "Secret" not in targets
    assert "Capital of Peru?" in targets


def test_glm_learns_to_write_the_next_header():
    glm = stock("glm4moe")
    call = reply("", tool_calls=[{"name": "map", "arguments": {}}])
    turns = [ASK, call, {"role": "tool", "content": "Lima"}, reply("Lima."), AGAIN, reply("Yes.")]
    assert [re.search(r"\w+\W*<\|\w+\|>$", target)[0] for target in spans(glm, turns)] == [
        "tool_call><|observation|>",
        "Lima.<|user|>",
        "Yes.<|user|>",
    ]
    assert spans(glm, [ASK, call])[0].endswith("</tool_call><|observation|>")
