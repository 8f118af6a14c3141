"""Prompts for generation, replies with a verdict, and preference pairs with images."""

import numpy as np
import pytest
from made import GPT2, SMOLLM, pretrained, store_of, targets
from PIL import Image

import h5store
from h5store.numpy import Dataset, Loader

ASKED = {"role": "user", "content": "Two and two?"}
RIGHT, WRONG = ({"role": "assistant", "content": said} for said in ("Four.", "Five."))


def documents_of(folder, records, **settings):
    return store_of(folder, records, seq_len=None, **settings)


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"prompt": [ASKED]}, {}),
        ({"messages": [ASKED, RIGHT]}, {}),
        ({"prompt": "Two and two?"}, {"as_chat": True}),
        ({"question": "Two and two?", "answer": "4"}, {"as_chat": True}),
    ],
)
def test_a_chat_prompt_ends_with_the_generation_prompt(tmp_path, record, settings):
    tokenizer = pretrained(SMOLLM)
    store = documents_of(tmp_path / "s", [record], task="prompt", tokenizer=tokenizer, **settings)
    wanted = tokenizer.apply_chat_template([ASKED], add_generation_prompt=True).input_ids
    assert store[0]["input_ids"].tolist() == wanted


def test_a_plain_prompt_has_its_bos_and_no_eos(tmp_path):
    tokenizer = pretrained("FacebookAI/roberta-base")
    store = documents_of(tmp_path / "s", [{"prompt": "Sky is"}], task="prompt", tokenizer=tokenizer)
    assert store[0]["input_ids"].tolist() == tokenizer("Sky is").input_ids[:-1]


def test_prompts_come_in_batches_with_their_answers(tmp_path):
    records = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": asked}],
            "reward_model": {"style": "rule", "ground_truth": answer},
        }
        for asked, answer in [("1+1", "2"), ("10+1", "11")]
    ]
    kept = "reward_model.ground_truth"
    store = documents_of(tmp_path / "s", records, task="prompt", keep_columns=[kept])
    [batch] = Loader(Dataset(store, columns=[kept]), batch_size=2, padding_side="left")
    assert "labels" not in batch and batch[kept] == ["2", "11"]
    assert store.decode(batch["input_ids"][0]) == "<eos>User: 1+1\nAssistant:"
    assert batch["attention_mask"][:, 0].tolist() == [0, 1]
    with pytest.raises(h5store.UsageError, match="overlong='drop'"):
        Dataset(store).pack(8, overlong="truncate")


def test_per_turn_is_refused_for_pairs_and_honoured_for_verdicts(tmp_path):
    pair = {"prompt": [ASKED], "chosen": [RIGHT], "rejected": [WRONG]}
    with pytest.raises(h5store.UsageError, match="leave --per-turn out"):
        documents_of(tmp_path / "pairs", [pair], per_turn=True)
    turns = [ASKED, WRONG, {"role": "tool", "content": "No."}, RIGHT]
    record = {"messages": turns, "label": True}
    store = documents_of(tmp_path / "verdicts", [record], task="unpaired", per_turn=True)
    assert (targets(store, 0), targets(store, 1)) == ([" Five.<eos>"], [" Four.<eos>"])


def test_plain_replies_with_verdicts_are_batched_as_trl_does(tmp_path):
    pytest.importorskip("trl")
    from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference

    tokenizer = pretrained(GPT2)
    said = [("The sky is", " blue.", True), ("Grass is", " made of old cheese.", False)]
    records = [{"prompt": p, "completion": c, "label": label} for p, c, label in said]
    store = documents_of(tmp_path / "s", records, task="unpaired", tokenizer=tokenizer)
    [batch] = Loader(Dataset(store), batch_size=2)
    wanted = DataCollatorForUnpairedPreference(tokenizer.eos_token_id)(
        [
            {
                "prompt_ids": tokenizer(prompt).input_ids,
                "completion_ids": tokenizer(completion + tokenizer.eos_token).input_ids,
                "label": label,
            }
            for prompt, completion, label in said
        ]
    )
    for name, values in wanted.items():
        assert batch[name].dtype == values.numpy().dtype and np.array_equal(batch[name], values)


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"messages": [ASKED, RIGHT, ASKED, WRONG], "kto_tag": False}, {}),
        ({"prompt": [ASKED, RIGHT, ASKED], "completion": [WRONG], "label": 0}, {}),
        ({"query": "2+2?", "response": "Five.", "ok": "bad"}, {"label_column": "ok"}),
    ],
)
def test_a_verdict_is_on_the_last_reply(tmp_path, record, settings):
    store = documents_of(tmp_path / "s", [record], task="unpaired", as_chat=True, **settings)
    assert (targets(store, 0), store[0]["label"]) == ([" Five.<eos>"], 0)


def test_verdicts_decide_the_fingerprint_and_must_be_clear(tmp_path):
    def prepared(name, *labels):
        records = [{"prompt": "a", "completion": "b", "label": label} for label in labels]
        return documents_of(tmp_path / name, records, task="unpaired")

    assert prepared("good", True).fingerprint != prepared("bad", False).fingerprint
    with pytest.raises(h5store.DataError, match=r"line 2: the verdict must be .*0\.7"):
        prepared("unclear", True, 0.7)


@pytest.mark.parametrize("task", ["prompt", "unpaired"])
def test_they_are_document_stores_and_use_the_chat_template(tmp_path, task):
    records = [{"prompt": "a", "completion": "b", "label": True}]
    with pytest.raises(h5store.UsageError, match=r"Leave --seq-len out.*pack\(16\)"):
        store_of(tmp_path / "rows", records, task=task)
    for as_chat in (None, False):
        options = {"task": task, "tokenizer": pretrained(SMOLLM), "as_chat": as_chat}
        store = documents_of(tmp_path / str(as_chat), records, **options)
        assert ("<|im_start|>" in store.decode(store[0]["input_ids"])) == (as_chat is None)
    assert Dataset(store).pack(16)[0]["input_ids"].shape == (16,)


@pytest.mark.slow
@pytest.mark.parametrize("seq_len", [None, 64])
@pytest.mark.parametrize("as_chat", [True, False])
def test_both_sides_of_a_pair_have_the_slots_of_its_image(tmp_path, seq_len, as_chat):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "red.png")
    record = {"prompt": "Colour?", "chosen": "Red", "rejected": "Blue", "images": ["red.png"]}
    options = {"tokenizer": pretrained(SMOLLM), "image_tokens": 3, "as_chat": as_chat}
    store = store_of(tmp_path / "s", [record], seq_len=seq_len, **options)
    assert store.images(0) == [(tmp_path / "red.png").read_bytes()]
    for side, said in [("chosen_", "Red"), ("rejected_", "Blue")]:
        slots = store[0][f"{side}input_ids"] == store.schema.details["image_token_id"]
        assert slots.sum() == 3 and not store[0][f"{side}loss_mask"][slots].any()
        assert targets(store, 0, side) == [f"{said}<|im_end|>"]
