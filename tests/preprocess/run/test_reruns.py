"""What `prepare` does with a folder that is not empty."""

import io
import json
import logging
import os
import shutil
import warnings

import pytest
from faults import FAST, contents, corpus, flip, stamps
from made import GPT2, jsonl, numbers, pretrained
from PIL import Image

import h5store
from h5store import DataError, StoreError, UsageError
from h5store.preprocess import prepare

pytestmark = pytest.mark.filterwarnings("ignore::h5store.preprocess.api.SummaryWarning")
TEXTS = [f"the text {n}" for n in range(40)]
DOCUMENTS = {"seq_len": None, "keep_columns": ["text"]}


@pytest.fixture
def source(tmp_path):
    return corpus(tmp_path / "corpus.jsonl")


@pytest.fixture
def small(tmp_path):
    return jsonl(tmp_path / "small.jsonl", TEXTS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("h5store"), "propagate", True)
    caplog.set_level(logging.INFO, "h5store")
    return caplog


def clean(source, **settings):
    prepare(source, folder := source.parent / "clean", **FAST | settings)
    return contents(folder)


def edit(path, share):
    """Change one character of the text that lies this far into a file."""
    data = bytearray(path.read_bytes())
    data[data.index(b"a", int(len(data) * share))] = ord("b")
    path.write_bytes(data)


def test_a_rerun_does_only_the_unfinished_tasks_and_says_so(source, out, log):
    assert prepare(source, out, part="0/2", **FAST) is None
    first = {path: stamp for path, stamp in stamps(out).items() if path.suffix == ".h5"}
    with pytest.raises(StoreError, match="unfinished"):
        h5store.open(out)
    prepare(source, out, **FAST)
    assert len(first) == 2 and first.items() <= stamps(out).items()
    assert "Reused 2 of 3 tasks" in log.text
    assert contents(out) == clean(source)


def test_a_rerun_of_a_finished_job_writes_nothing(source, out, log):
    fingerprint, before = prepare(source, out, **FAST).fingerprint, stamps(out)
    assert prepare(source, out, **FAST | {"workers": 2}).fingerprint == fingerprint
    assert prepare(source, out, part="1/2", **FAST).fingerprint == fingerprint
    assert stamps(out) == before
    assert "is up to date" in log.text


def test_the_bar_moves_while_a_finished_store_is_compared(source, out, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    from h5store.preprocess.run import scheduler as running

    def every_update(**options):
        return bar(mininterval=0, miniters=1, file=terminal, **options)

    bar, terminal = running.tqdm, Terminal()
    monkeypatch.setattr(running, "tqdm", every_update)
    for word in ("Preparing", "Comparing"):
        prepare(source, out, **FAST)
        assert f"{word}: 100%" in terminal.getvalue()


@pytest.mark.parametrize("kind", [{}, DOCUMENTS], ids=["rows", "documents"])
@pytest.mark.parametrize("fault", ["input", "receipt", "cut shard", "missing shard"])
def test_a_task_whose_receipt_no_longer_holds_is_done_again(source, out, log, fault, kind):
    prepare(source, out, part="0/2", **FAST | kind)
    if fault == "input":
        edit(source, 0.1)
    elif fault == "receipt":
        flip(min(out.rglob("*.receipt")), 200)
    elif fault == "cut shard":
        os.truncate(min(out.glob("*.h5")), 100)
    else:
        min(out.glob("*.h5")).unlink()
    prepare(source, out, **FAST | kind)
    assert "Reused 1 of 3 tasks" in log.text
    assert contents(out) == clean(source, **kind)


def test_the_last_part_does_not_finish_from_receipts_for_an_older_input(source, out):
    prepare(source, out, part="0/2", **FAST)
    edit(source, 0.1)
    assert prepare(source, out, part="1/2", **FAST) is None
    prepare(source, out, part="0/2", **FAST)
    assert contents(out) == clean(source)


@pytest.mark.parametrize("share", [0.1, 0.95])
def test_an_input_that_changes_during_the_run_is_named(source, out, share):
    last = json.loads(source.read_text().splitlines()[-1])

    def meddle(record):
        if record == last:
            edit(source, share)
        return record

    with pytest.raises(DataError, match=r"corpus\.jsonl changed while it was read"):
        prepare(source, out, record_fn=meddle, **FAST)
    assert not (out / "manifest.json").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seq_len": 256}, "seq_len was 512, and is now 256"),
        ({"packing": "best-fit", "compact": False}, "packing was 'concat'.*; compact was True"),
        ({"splits": "a=0.5,b=0.5"}, "splits was None"),
        ({"record_fn": lambda record: record}, "record_fn has changed"),
    ],
)
@pytest.mark.parametrize("part", [None, "0/2"])
def test_other_settings_are_refused_by_name(source, out, settings, message, part):
    prepare(source, out, part=part, **FAST)
    before = stamps(out)
    with pytest.raises(UsageError, match=f"{message}.*--overwrite"):
        prepare(source, out, **FAST | settings)
    assert stamps(out) == before


def test_other_inputs_are_refused_by_name(source, small, out):
    prepare([source, small], out, **FAST)
    for inputs, message in [
        ([source], "now lack .*small.jsonl"),
        ([small, source], "in another order"),
        ([source, small, jsonl(out.parent / "new.jsonl", TEXTS)], "now include .*new.jsonl"),
    ]:
        with pytest.raises(UsageError, match=message):
            prepare(inputs, out, **FAST)
    edit(source, 0.5)
    with pytest.raises(UsageError, match=r"content of \S*corpus.jsonl has changed"):
        prepare([source, small], out, **FAST)
    jsonl(small, TEXTS[1:])
    with pytest.raises(UsageError, match=r"content of \S*small.jsonl has changed"):
        prepare([source, small], out, **FAST)


def test_a_generator_is_compared_by_its_records(out):
    for _ in range(2):
        prepare(({"text": text} for text in TEXTS), out, **FAST)
    with pytest.raises(UsageError, match="has changed"):
        prepare(({"text": text} for text in TEXTS[1:]), out, **FAST)
    with pytest.raises(UsageError, match="not a generator"):
        prepare(({"text": text} for text in TEXTS), out, part="0/2", **FAST)


def test_moving_the_inputs_and_the_store_changes_nothing(small, out, tmp_path):
    prepare(small, out, **FAST)
    small, out = small.rename(tmp_path / "renamed.jsonl"), out.rename(tmp_path / "moved")
    before = stamps(out)
    prepare(small, out, **FAST)
    assert stamps(out) == before


def test_a_file_name_that_is_not_utf8_is_kept(tmp_path, out):
    source = jsonl(tmp_path / os.fsdecode(b"caf\xe9.jsonl"), TEXTS)
    for _ in range(2):
        assert prepare(source, out, **FAST).origin(0)[0][1] == 1


@pytest.mark.slow
def test_one_changed_merge_is_another_tokenizer_and_another_folder_is_not(small, out, tmp_path):
    pretrained(GPT2).save_pretrained(first := tmp_path / "first")
    prepare(small, out, **FAST | {"tokenizer": first})
    shutil.move(first, second := tmp_path / "second")
    before = stamps(out)
    prepare(small, out, **FAST | {"tokenizer": second})
    rules = json.loads((second / "tokenizer.json").read_text())
    del rules["model"]["merges"][-1]  # no text here needs it
    (second / "tokenizer.json").write_text(json.dumps(rules))
    with pytest.raises(UsageError, match="tokenizer has changed"):
        prepare(small, out, **FAST | {"tokenizer": second})
    assert stamps(out) == before
    flip(saved := next(out.glob("tokenizer-*/tokenizer.json")), 1000)
    with pytest.raises(StoreError, match=f"{saved} is damaged"):
        h5store.open(out).verify()
    prepare(small, out, overwrite=True, **FAST)
    assert contents(out) == clean(small)


def test_one_template_character_or_a_mask_option_is_refused_by_name(tmp_path, out):
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    chat = jsonl(tmp_path / "chat.jsonl", [{"messages": turns}])
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    prepare(chat, out, chat_template=template, **FAST)
    with pytest.raises(UsageError, match="per_turn was False, and is now True"):
        prepare(chat, out, chat_template=template, per_turn=True, **FAST)
    template.write_text(template.read_text().replace(";", "."))
    with pytest.raises(UsageError, match="chat_template has changed"):
        prepare(chat, out, chat_template=template, **FAST)


def test_a_store_from_the_writer_or_a_strangers_manifest_is_refused(small, out, tmp_path):
    numbers(out, 3)
    with pytest.raises(UsageError, match="not made by prepare"):
        prepare(small, out, **FAST)
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(StoreError, match="not an h5store manifest"):
        prepare(small, tmp_path / "app", overwrite=True, **FAST)
    assert contents(tmp_path / "app") == {"manifest.json": b'{"name": "an app"}'}


def test_the_writer_leaves_an_unfinished_job_alone(source, out):
    prepare(source, out, part="0/2", **FAST)
    with pytest.raises(StoreError, match="unfinished prepare job"):
        numbers(out, 3)


def test_an_overwrite_keeps_the_old_store_until_the_new_one_is_whole(source, out, log):
    old, new = prepare(source, out, **FAST), FAST | {"seq_len": 256, "overwrite": True}
    assert prepare(source, out, part="0/2", **new) is None
    assert prepare(source, out, **FAST).fingerprint == old.fingerprint  # and spares the new work
    h5store.open(out).verify()
    prepare(source, out, **new)
    assert "Reused 2 of 3" in log.text
    assert contents(out) == clean(source, seq_len=256)


@pytest.mark.parametrize("old", [None, "a=0.5,b=0.5"])
@pytest.mark.parametrize("new", [None, "b=0.5,c=0.5"])
def test_an_overwrite_deletes_only_what_h5store_wrote(small, out, old, new):
    prepare(small, out, splits=old, **FAST | {"seq_len": 8})
    numbers(out / "nested", 3)
    for name in ("notes.txt", "shard-1.h5", "tokenizer-mine/tokenizer.json", "b/notes.txt"):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
    mine = {n: d for n, d in contents(out).items() if d == b"mine" or n.startswith("nested")}
    prepare(small, out, splits=new, overwrite=True, **FAST)
    assert contents(out) == clean(small, splits=new) | mine | {"tokenizer-mine": None, "b": None}


@pytest.mark.parametrize("parts", [[None], ["0/2", "1/2"]])
@pytest.mark.parametrize("pattern", ["shard-000001-*", "manifest.json"])
def test_an_overwrite_mends_a_damaged_store(source, out, pattern, parts):
    prepare(source, out, **FAST)
    os.truncate(damaged := next(out.glob(pattern)), 50)
    with pytest.raises(StoreError, match=f"{damaged.name}.*--overwrite"):
        prepare(source, out, **FAST)
    for part in parts:
        prepare(source, out, overwrite=True, part=part, **FAST)
    assert contents(out) == clean(source)


def test_an_overwrite_that_keeps_nothing_leaves_the_old_store(small, out):
    prepare(small, out, **FAST)
    before = contents(out)
    with pytest.raises(DataError, match="No document fell in the split 'b'"):
        prepare(small, out, splits="a=0.999999,b=0.000001", overwrite=True, **FAST)
    assert contents(out) == before


def test_a_finished_document_store_is_compared_as_rows_are(small, out):
    prepare(small, out, **FAST | DOCUMENTS)
    before = stamps(out)
    prepare(small, out, **FAST | DOCUMENTS | {"compact": False})
    for changed, message in [
        ({"shuffle": 0}, "shuffle was None, and is now 0"),
        ({"compress": True}, "compress was False, and is now True"),
        ({"keep_columns": None, "seq_len": 8}, "seq_len was None, and is now 8"),
    ]:
        with pytest.raises(UsageError, match=message):
            prepare(small, out, **FAST | DOCUMENTS | changed)
    jsonl(small, TEXTS[::-1])
    with pytest.raises(UsageError, match=r"content of \S*small.jsonl has changed"):
        prepare(small, out, **FAST | DOCUMENTS)
    assert stamps(out) == before


@pytest.mark.parametrize("pattern", ["shard-*", "inputs-*"])
def test_an_overwrite_mends_a_document_store_and_turns_it_into_rows(small, out, pattern):
    prepare(small, out, **FAST | DOCUMENTS)
    whole = contents(out)
    for file in out.glob(pattern):
        os.truncate(file, 50)
    with pytest.raises(StoreError, match="--overwrite"):
        prepare(small, out, **FAST | DOCUMENTS)
    prepare(small, out, overwrite=True, **FAST | DOCUMENTS)
    assert contents(out) == whole
    prepare(small, out, overwrite=True, **FAST)
    assert contents(out) == clean(small)


@pytest.mark.slow
def test_a_rerun_notices_an_image_file_that_has_changed(tmp_path):
    source = jsonl(tmp_path / "in.jsonl", [{"image": "a.png", "caption": "A dot."}])
    options = {"tokenizer": pretrained(GPT2), "image_tokens": 2, "workers": 1}
    Image.new("L", (2, 2), 0).save(tmp_path / "a.png")
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            prepare(source, tmp_path / "s", **options)
    Image.new("L", (2, 2), 9).save(tmp_path / "a.png")
    with pytest.raises(h5store.UsageError, match="an image file has changed"):
        prepare(source, tmp_path / "s", **options)
