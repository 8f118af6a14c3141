import json

import pytest
from made import GPT2, command, documents, jsonl, pretrained, targets

import h5store
from h5store.preprocess import Settings

BYTES = ("--tokenizer", "bytes", "--seq-len", 16)


@pytest.mark.slow
def test_the_command_prepares_with_a_real_tokenizer_and_sums_up(tmp_path):
    texts = ["First text.", "", "Second text, a little longer."]
    arguments = (jsonl(tmp_path / "in.jsonl", texts), "--out", tmp_path / "s", "--seq-len", 4)
    done = command("prepare", *arguments, "--tokenizer", GPT2)
    assert done.returncode == 0, done.stderr
    wanted = [[*pretrained(GPT2)(text).input_ids, 50_256] for text in texts if text]
    assert documents(h5store.open(tmp_path / "s")) == wanted
    for said in ("2 kept, from 3 records", "12 in = 12 kept + 0 dropped", "1 record: empty"):
        assert said in done.stdout


def test_every_setting_is_a_flag():
    shown = command("prepare", "--help").stdout
    assert [
        name for name in Settings.model_fields if f"--{name.replace('_', '-')}" not in shown
    ] == []


@pytest.mark.slow
def test_flags_win_over_the_config_and_a_function_comes_from_a_file(tmp_path):
    jsonl(tmp_path / "in.jsonl", [{"q": "1?", "a": "one"}])
    (tmp_path / "shape.py").write_text("def qa(r): return {'prompt': r['q'], 'completion': r['a']}")
    (tmp_path / "job.yaml").write_text("tokenizer: bytes\nseq_len: 4\ncompact: true\nout: s\n")
    flags = ("--config", "job.yaml", "--seq-len", 8, "--record-fn", "shape.py:qa")
    assert command("prepare", "in.jsonl", *flags, cwd=tmp_path).returncode == 0
    assert targets(h5store.open(tmp_path / "s"), 0) == ["one<eos>"]
    assert json.loads(command("info", tmp_path / "s", "--json").stdout)["compact"] is True


@pytest.mark.parametrize(
    ("content", "flags", "status", "said"),
    [
        ('{"text": "a"}\n{"text": \x1b[2J\n', BYTES, 1, "in.jsonl, line 2: "),
        ('{"body\\u001b[2J": "a"}\n', BYTES, 1, "Its columns are: body\\x1b[2J."),
        (None, BYTES, 2, "in.jsonl: no such file"),
        ('{"text": "a"}', ("--seq-len", 16), 2, "tokenizer is missing"),
        ('{"text": "a"}', (*BYTES, "--packng", "none"), 2, "--packing"),
        ('{"text": "a"}', (*BYTES, "--workers", "many"), 2, "workers='many'"),
    ],
)
def test_bad_input_gives_one_message_and_no_store(tmp_path, content, flags, status, said):
    if content:
        (tmp_path / "in.jsonl").write_text(content)
    done = command("prepare", "in.jsonl", "--out", "s", *flags, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert said in done.stderr
    assert "Traceback" not in done.stderr and "\x1b" not in done.stderr
    assert not (tmp_path / "s" / "manifest.json").exists()


def test_flags_that_are_given_twice_add_up(tmp_path):
    texts = [letter * 20 for letter in "abcdef"]
    records = [{"text": text, "n": n, "m": -n} for n, text in enumerate(texts)]
    jsonl(tmp_path / "in.jsonl", records)
    jsonl(tmp_path / "b.jsonl", [texts[1]])
    jsonl(tmp_path / "c.jsonl", [texts[2]])
    first = "in.jsonl --out all --tokenizer bytes --keep-columns n --keep-columns m"
    second = "all --out some --decontaminate b.jsonl --decontaminate c.jsonl"
    for flags in (first.split(), [*second.split(), "--where", "n > 0 or n < 0", "--where", "m>-5"]):
        done = command("prepare", *flags, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    store = h5store.open(tmp_path / "some")
    assert [store[row]["n"] for row in range(len(store))] == [3, 4]
