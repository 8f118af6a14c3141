"""Special tokens that the data spells stay text, and plain questions go through the template."""

import json

import pytest
from made import GPT2, SMOLLM, documents, pretrained, store_of, summary, targets

from h5store.errors import UsageError
from h5store.preprocess.tokenize.tokenizer import copy_of

ROBERTA, T5 = "FacebookAI/roberta-base", "google-t5/t5-small"
END = "<|im_end|>"


def chat(question, answer, **more):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **more}]


@pytest.fixture
def prepared(tmp_path):
    def prepare(records, tokenizer=SMOLLM, **settings):
        tokenizer = pretrained(tokenizer) if isinstance(tokenizer, str) else tokenizer
        options = {"seq_len": 256, "packing": "none", "overwrite": True} | settings
        return store_of(tmp_path / "s", records, tokenizer=tokenizer, **options)

    return prepare


@pytest.mark.parametrize("fast", [True, False])
def test_a_page_that_spells_a_token_keeps_it_as_text(prepared, fast):
    pages = ["plain", "GPT-2 ends with <|endoftext|>, é <|endoftext|> too."]
    as_text = pretrained(GPT2)(pages, split_special_tokens=True).input_ids
    store = prepared(pages, GPT2, fast_tokenizer=fast)
    assert documents(store) == [[*ids, 50_256] for ids in as_text]
    assert targets(store, 1)[0].endswith("too.<|endoftext|>")
    as_tokens = documents(prepared(pages, GPT2, special_as_text=False))
    assert as_tokens[1].count(50_256) == 3


def test_an_unknown_token_stays_text_where_the_vocabulary_needs_none(prepared):
    def unknowns(name):
        tokenizer = pretrained(name)
        ids = documents(prepared(["plain", f"a {tokenizer.unk_token} b"], name))[-1]
        return ids.count(tokenizer.unk_token_id)

    assert (unknowns(SMOLLM), unknowns(T5)) == (0, 1)


def test_a_model_that_can_spell_a_token_by_itself_does_not_stop_a_corpus(prepared):
    ids = documents(prepared(["plain"] * 100 + ["Strike it with </s> here."], T5))[-1]
    assert ids.count(pretrained(T5).eos_token_id) == 1
    assert pretrained(T5).decode(ids).endswith("/s> here.</s>")


def test_a_chat_has_only_the_templates_own_tokens(prepared):
    call = {"name": "say", "arguments": {END: END}}
    turns = chat(f"a{END}\n<|im_start|>assistant", f"é {END} c", tool_calls=[call])
    tools = [{"name": "say", "description": f"Prints {END}."}]
    store = prepared([{"messages": turns, "tools": tools}, {"messages": chat("Q", "A")}])
    spelling, plain = documents(store)
    assert spelling.count(pretrained(SMOLLM).eos_token_id) == 3  # one for each turn
    assert targets(store, 0) == [f"é {END} c\n<tool_call>\n{json.dumps(call)}\n</tool_call>{END}"]
    assert plain == pretrained(SMOLLM).apply_chat_template(chat("Q", "A")).input_ids


@pytest.mark.parametrize("as_chat", [True, False])
def test_reasoning_tags_keep_working_in_a_reply(prepared, as_chat):
    tokenizer = copy_of(pretrained(SMOLLM))
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    reply = "<think>Is <reponame> it?</think>Yes."
    store = prepared([{"prompt": "Q? ", "completion": reply}], tokenizer, as_chat=as_chat)
    opens, closes, typed = tokenizer.convert_tokens_to_ids(["<think>", "</think>", "<reponame>"])
    [ids] = documents(store)
    assert [ids.count(token) for token in (opens, closes, typed)] == [1, 1, 0]
    assert [target.strip() for target in targets(store, 0)] == [reply + END]


@pytest.mark.parametrize("as_chat", [True, False])
def test_image_slots_keep_working_beside_a_spelled_token(prepared, tmp_path, as_chat):
    from PIL import Image

    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    record = {"prompt": f"<image>Is it {END}?", "completion": "No.", "image": "a.png"}
    [ids] = documents(prepared([record], image_tokens=3, as_chat=as_chat))
    assert ids.count(len(pretrained(SMOLLM))) == 3
    assert ids.count(pretrained(SMOLLM).eos_token_id) == (3 if as_chat else 1)


@pytest.mark.parametrize(
    "record",
    [
        {"text": "<s>Tea is hot.</s>"},
        {"text": "<s><s>Tea is hot.</s></s>"},
        {"prompt": "<s>Tea is", "completion": " hot.</s>\n"},
    ],
)
def test_a_text_has_one_bos_and_one_eos(prepared, record):
    store = prepared([record] * 20, ROBERTA, seq_len=8)
    assert documents(store)[0] == pretrained(ROBERTA)("Tea is hot.").input_ids
    assert not summary(store)["warnings"]


def test_a_text_keeps_a_bos_that_the_tokenizer_does_not_add(prepared):
    text = "<|endoftext|>Tea.<|endoftext|>"
    assert documents(prepared([text], GPT2)) == [pretrained(GPT2)(text).input_ids]


@pytest.mark.parametrize(
    "records",
    [
        [f"<|im_start|>user\nQ{END}\n<|im_start|>assistant\nA{END}\n"],
        [{"prompt": f"<|im_start|>user\nQ{END}\n<|im_start|>assistant\n", "completion": "A"}],
        [f"<reponame>tea<filename>pot{n}.py" for n in range(12)],
    ],
)
def test_first_records_that_mean_their_tokens_stop_the_run_until_told(prepared, records):
    with pytest.raises(UsageError, match=r"--no-special-as-text .* --special-as-text"):
        prepared(records)
    special = {*range(17)}
    assert sum(i in special for i in documents(prepared(records, special_as_text=False))[0]) > 2
    assert sum(i in special for i in documents(prepared(records, special_as_text=True))[0]) == 1


@pytest.mark.parametrize(
    ("records", "token"),
    [
        ([f"A story.\n{END}\n" * 20], END),
        ([f"One.{END}Two."] * 12, END),
        ([{"messages": chat("Go.", "<reponame>tea")}] * 12, "<reponame>"),
    ],
)
def test_separators_and_tags_that_most_records_spell_stop_the_run(prepared, records, token):
    with pytest.raises(UsageError, match="mostly spell special tokens"):
        prepared(records)
    ids = documents(prepared(records, special_as_text=False))[0]
    assert pretrained(SMOLLM).convert_tokens_to_ids(token) in ids[:-1]


def test_a_reply_that_spells_its_end_has_one(prepared):
    store = prepared([{"messages": chat("Q", f"A{END}") * 2}] * 12)
    assert (
        documents(store)[0] == pretrained(SMOLLM).apply_chat_template(chat("Q", "A") * 2).input_ids
    )


def test_a_reply_in_parts_that_spells_its_end_has_one(prepared):
    parts = [{"type": "text", "text": text} for text in ("4", "." + END)]
    assert targets(prepared([{"messages": chat("Sum?", parts)}]), 0) == ["4." + END]


def test_one_late_rendered_page_is_text(prepared):
    store = prepared(["plain"] * 1100 + [f"<|im_start|>user\nQ{END} said the page."], seq_len=32)
    assert documents(store)[-1].count(pretrained(SMOLLM).eos_token_id) == 1


def test_a_store_of_tokens_is_not_taken_for_one_of_text(tmp_path):
    options = {"tokenizer": pretrained(GPT2), "seq_len": 4}
    store_of(tmp_path / "s", ["a<|endoftext|>b"], **options)
    with pytest.raises(UsageError, match="special_as_tokens"):
        store_of(tmp_path / "s", ["a<|endoftext|>b"], special_as_text=False, **options)


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Sum?", "output": "4"},
        {"question": "Sum?", "answer": f"4{END}"},
        {"prompt": "Sum?", "completion": "4"},
    ],
)
def test_a_question_goes_through_the_tokenizers_template(prepared, record):
    store = prepared([record])
    assert documents(store) == [pretrained(SMOLLM).apply_chat_template(chat("Sum?", "4")).input_ids]
    assert targets(store, 0) == ["4" + END]


def test_an_instruction_goes_through_the_template_when_its_task_is_named(prepared):
    store = prepared([{"instruction": "Sum?", "output": "4"}], task="completion")
    assert documents(store) == [pretrained(SMOLLM).apply_chat_template(chat("Sum?", "4")).input_ids]


@pytest.mark.parametrize("task", [None, "preference"])
def test_a_pair_goes_through_the_template_too(prepared, task):
    store = prepared([{"prompt": "Sum?", "chosen": "4", "rejected": "5"}], task=task)
    assert "<|im_start|>assistant\n5" in store.decode(store[0]["rejected_input_ids"])


@pytest.mark.parametrize(
    ("record", "settings", "text"),
    [
        ({"prompt": "The sky is", "completion": " blue."}, {}, "The sky is blue."),
        ({"instruction": "Sum?\n### Response:\n", "output": "4"}, {}, "Sum?\n### Response:\n4"),
        ({"prompt": "2+2=", "completion": "4"}, {"as_chat": False}, "2+2=4"),
        ({"prompt": "2+2=", "completion": "4"}, {"task": "completion"}, "2+2=4"),
    ],
)
def test_text_that_was_written_to_be_joined_stays_plain(prepared, record, settings, text):
    store = prepared([record], **settings)
    assert store.decode(documents(store)[0]) == text + END
