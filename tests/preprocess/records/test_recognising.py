import json

import datasets
import pytest
from made import documents, jsonl, store_of, summary, targets

import h5store
from h5store.preprocess import Settings, prepare

CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    ("record", "settings", "said"),
    [
        ({"text": "a", "url": "u"}, {}, "text (columns: text; not used: url)"),
        ({" Text ": "a"}, {}, "text (columns: text)"),
        ({"content": "a"}, {}, "text (columns: content as text)"),
        ({"text": "a", "source": "web", "image": "u"}, {}, "text (columns: text; not used: s"),
        ({"text": "a", "label": 1}, {}, "texts with classes"),
        ({"text": "a", "label": 1}, {"task": "text"}, "text (columns: text; not used: label)"),
        ({"Body": "a", "label": 1}, {"text_column": "body"}, "text (columns: body as text"),
        ({"b": "a", "y": 1}, {"text_column": "b", "label_column": "y"}, "texts with classes"),
        ({"instruction": "i", "output": "o", "text": "io"}, {}, "instructions and responses"),
        ({"question": "q", "answer": "a"}, {}, "instructions and responses"),
        ({"a": "q", "b": "a"}, {"prompt_column": "a", "completion_column": "b"}, "prompts and"),
        ({"prompt": "q", "messages": CHAT}, {}, "conversations (columns: messages; not used: p"),
        ({"messages": json.dumps(CHAT)}, {}, "conversations"),
        ({"log": CHAT}, {"messages_column": "log"}, "conversations (columns: log as messages)"),
        ({"dialogue": "A: hi", "summary": "s"}, {}, "sources and targets"),
        ({"source": "s", "target": "t"}, {}, "sources and targets"),
        ({"w": "a", "l": "b"}, {"chosen_column": "w", "rejected_column": "l"}, "preference pairs"),
    ],
)
def test_records_are_recognised_by_their_columns(tmp_path, record, settings, said):
    store = store_of(tmp_path / "s", [record], seq_len=64, **settings)
    assert summary(store)["recognised"].startswith(said)


def test_a_conversational_prompt_is_no_target(tmp_path):
    record = {"prompt": [*CHAT, CHAT[0]], "completion": [{"role": "assistant", "content": "b"}]}
    assert targets(store_of(tmp_path / "s", [record], seq_len=96), 0) == [" b<eos>"]


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"body": "a", "id": 1}, {}, r"s\.jsonl has no column.*: body, id\..*--text-column"),
        ({"body": "a"}, {"text_column": "bdy"}, "no column 'bdy' for --text-column.*: body"),
        ({"text": "a"}, {"task": "chat"}, "columns are: text.*--messages-column"),
        ({"prompt": "p", "completion": "c", "label": False}, {}, "label=train"),
        ({"text": "a"}, {"chat_template": "plain"}, "--chat-template is for conversations"),
        ({"text": "a"}, {"seq_length": 8}, r"seq_length \(did you mean seq_len\?\)"),
        ({"text": "a"}, {"packing": "best"}, "packing='best': input should be 'concat'"),
        ({"text": "a"}, {"seq_len": 0}, "seq_len=0"),
        ({"text": "a"}, {"splits": "train=0.5"}, "add up to 1, not 0.5"),
        ({"text": "a"}, {"splits": "../up=1"}, "cannot name a folder"),
        ({"text": "a"}, {"tokenizer": "/no/such/folder"}, "Cannot load the tokenizer '/no/such"),
        ({"text": "a", "label": 1}, {"packing": "best-fit"}, "leave --packing out"),
    ],
)
def test_what_cannot_be_done_is_said_before_anything_is_written(
    tmp_path, record, settings, message
):
    with pytest.raises(h5store.Error, match=message):
        store_of(tmp_path / "s", [record], **settings)
    assert not (tmp_path / "s").exists()


def test_bad_records_stop_a_run_or_are_listed(tmp_path):
    lines = [json.dumps({"text": f"document {number}"}) for number in range(1000)]
    lines[99], lines[499], lines[899] = r'{"text": "\ud800"}', '{"text": null}', '{"text": "cut'
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    options = {"tokenizer": "bytes", "seq_len": 64}
    with pytest.raises(h5store.DataError, match=r"in\.jsonl, line 100: .*surrogate") as raised:
        prepare(source, tmp_path / "s", **options)
    assert "line 500: text is null" in str(raised.value) and "--on-error skip" in str(raised.value)
    with pytest.raises(h5store.StoreError, match="unfinished"):
        h5store.open(tmp_path / "s")
    with pytest.warns(UserWarning, match="3 bad records were skipped"):
        store = prepare(source, tmp_path / "s", on_error="skip", **options)
    assert len(documents(store)) == 997
    assert [(one["file"], one["line"]) for one in store.rejected()] == [
        (str(source), line) for line in (100, 500, 900)
    ]


def test_a_bad_line_deep_in_a_big_file_has_its_own_number(tmp_path):
    records = ["x" * 500] * 6000
    records[5432] = {"txt": "a"}
    with pytest.raises(h5store.DataError, match=r"line 5433: no column 'text' \(it has: txt\)"):
        store_of(tmp_path / "s", records, seq_len=512)


def test_a_file_with_no_good_record_says_why(tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"text": oops}\n')
    with pytest.raises(h5store.DataError, match=r"in\.jsonl, line 1: "):
        prepare(source, tmp_path / "s", tokenizer="bytes", seq_len=8)


def test_a_record_function_reshapes_multiplies_and_filters(tmp_path):
    def reshape(record):
        if answers := record.pop("answers"):
            return [{"prompt": record["q"], "completion": answer} for answer in answers]
        return None

    records = [{"q": "1?", "answers": ["a", "b"]}, {"q": "2?", "answers": []}, {"q": "3?"}]
    options = {"tokenizer": "bytes", "seq_len": 4, "record_fn": reshape}
    store = prepare(records[:2], tmp_path / "s", **options)
    assert [targets(store, row) for row in (0, 1)] == [["a<eos>"], ["b<eos>"]]
    assert summary(store)["dropped"] == {"left out by the record function": 1}
    with pytest.raises(h5store.UsageError, match="record_fn"):
        prepare(records[:2], tmp_path / "s", **options | {"record_fn": lambda one: one["q"]})
    with pytest.raises(h5store.DataError, match=r"line 3: the record function failed: KeyError"):
        prepare(records, tmp_path / "t", **options)


def test_settings_are_the_same_from_keywords_a_model_and_yaml(tmp_path):
    source = jsonl(tmp_path / "in.jsonl", ["abc", "def", "ghi"])
    config = tmp_path / "config.yaml"
    config.write_text(
        f"inputs: [{source}]\ntokenizer: bytes\nseq-len: 9\npacking: none\nlimit: 2\n"
    )
    settings = {"tokenizer": "bytes", "seq_len": 4, "packing": "none", "limit": 2}
    stores = [
        prepare(source, tmp_path / "a", **settings),
        prepare(source, tmp_path / "b", config=Settings(**settings)),
        prepare(out=tmp_path / "c", config=config, seq_len=4),
    ]
    assert [len(store) for store in stores] == [2] * 3
    assert (
        stores[0].info()["settings"] == stores[1].info()["settings"] == stores[2].info()["settings"]
    )


@pytest.mark.parametrize(
    "line", ["record_fn: os:getcwd", "trust_remote_code: true", "limit: !!python/name:os.getcwd"]
)
def test_a_config_file_cannot_run_code(tmp_path, line):
    (config := tmp_path / "config.yaml").write_text(f"tokenizer: bytes\nseq_len: 8\n{line}\n")
    with pytest.raises(h5store.UsageError, match=r"config\.yaml"):
        prepare([{"text": "a"}], tmp_path / "s", config=config)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_kind_of_source_gives_the_same_store(tmp_path):
    records = [{"text": f"document {number}"} for number in range(10)]
    (folder := tmp_path / "data").mkdir()
    jsonl(folder / "train.jsonl", [{"text": "other"}] * 15 + records)
    (data := datasets.Dataset.from_list(records)).save_to_disk(tmp_path / "saved")
    sources = [
        (records, {}),
        (iter(records), {}),
        (data, {}),
        (data.to_iterable_dataset(), {}),
        (tmp_path / "saved", {}),
        (f"hf:{folder}", {"split": "train[60%:]"}),
    ]
    stores = [
        prepare(source, tmp_path / str(number), tokenizer="bytes", seq_len=8, **options)
        for number, (source, options) in enumerate(sources)
    ]
    assert documents(stores[0]) == [[*record["text"].encode(), 256] for record in records]
    assert len({store.fingerprint for store in stores}) == 1
