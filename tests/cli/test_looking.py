import json
import re
import subprocess
import sys
import textwrap
import warnings
from itertools import islice

import numpy as np
import pytest
from made import command, numbers, store_of
from zoo import CAUSAL, VSL, folder_of, llava_folder, shard

import h5store
from h5store.numpy import Dataset, Loader

E = 256


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    records = [{"prompt": "Q? ", "completion": "Yes"}, {"prompt": "R? ", "completion": "No"}]
    return store_of(tmp_path_factory.mktemp("looking") / "s", records, packing="best-fit")


def test_info_counts_in_words_and_as_json(run, store):
    assert "13 in = 13 kept + 0 dropped" in run("info", store.path)[1]
    found = json.loads(run("info", store.path, "--json")[1])
    assert (found["rows"], found["fingerprint"]) == (1, store.fingerprint)
    assert "2 in 2 shards" in run("info", store.path, store.path)[1]


def test_looking_imports_neither_torch_nor_transformers(store, tmp_path):
    script = """
import sys
from h5store.cli import _app
for path in sys.argv[1:]:
    for line in (["info", path], ["show", path, "0"], ["verify", path]):
        _app(line, standalone_mode=False)
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    folders = [store.path, llava_folder(tmp_path, [["a.png"]])]
    subprocess.run([sys.executable, "-c", script, *folders], check=True, capture_output=True)


def test_show_marks_targets_documents_and_padding(run, store):
    status, out, _ = run("show", store.path, -1)
    assert status == 0 and "s.jsonl, lines 1, 2" in out and "\x1b" not in out
    assert "▶Q? ⟦Yes<eos>⟧▶R? ⟦No<eos>⟧… 3 tokens of padding" in out
    assert "\x1b[32m⟦Yes" in run("show", store.path, 0, "--color")[1]


def test_show_serves_pairs_classes_and_own_fields(run, tmp_path):
    store_of(tmp_path / "pairs", [{"prompt": "Q ", "chosen": "a", "rejected": "b"}])
    store_of(tmp_path / "classes", [{"text": "a", "label": "bad"}, {"text": "b", "label": "good"}])
    numbers(tmp_path / "own", 3, start=40)
    assert "rejected:\nQ ⟦b<eos>⟧" in run("show", tmp_path / "pairs", 0)[1]
    assert "label 1: good" in run("show", tmp_path / "classes", 1)[1]
    assert "value: 42" in run("show", tmp_path / "own", 2)[1]


def test_terminal_escapes_in_data_and_names_stay_text(run, tmp_path):
    store = store_of(tmp_path / "s\x1b[1m", ["\x1b[2J\x9b\u202e\r⟦x⟧ [red]"], seq_len=32)
    zoo = llava_folder(tmp_path / "zoo", [["\x1b]0;.png"]])
    folder_of(tmp_path / "named", [[[1], [1], [2]]], processing={"huggingface_tokenizer": "\x1b"})
    for path in (store.path, zoo, tmp_path / "named", tmp_path / "\x1bnone"):
        for line in (["info", path], ["info", path, "--json"], ["show", path, 0], ["verify", path]):
            assert not set("\x1b\x9b\u202e\r") & set("".join(run(*line)[1:]))
    assert r"\x1b[2J\x9b\u202e\r\u27e6x\u27e7 [red]" in run("show", store.path, 0)[1]


def test_show_gives_model_zoos_ids_or_their_text(run, tmp_path):
    data = [[97, 98, 99, 100], [1, 0, 1, 1], [98, 99, 100, E], [1, 0, 1, 0], [0, 1, 0, 1]]
    folder_of(tmp_path, [data], VSL)
    out = run("show", tmp_path, 0)[1]
    assert "▶97 ⟦98 ⟧▶99 ⟦100 256 ⟧" in out and "--tokenizer bytes" in out
    assert "▶a⟦b⟧▶c⟦d<eos>⟧" in run("show", tmp_path, 0, "--tokenizer", "bytes")[1]
    assert "variable-length" in run("info", tmp_path)[1]


def test_sample_shards_of_every_kind_can_be_looked_at(run, zoo_samples):
    for folder in (path for path in zoo_samples.iterdir() if path.is_dir()):
        length = ["--seq-len", 64] if folder.name == "corpus" else []
        assert [run(name, folder)[0] for name in ("info", "verify")] == [0, 0]
        assert "⟦" in run("show", folder, 0, *length)[1].partition("\n\n")[2]
    [_, answer, _] = h5store.open(zoo_samples / "finetune").show(0).sequences["input"]
    mask = np.load(zoo_samples / "finetune/expected.npz")["data"][0, 1]
    assert (answer.kind, answer.tokens) == ("target", mask.sum())


def test_features_and_lengths_are_flags(run, tmp_path):
    folder_of(tmp_path / "zoo", [[[1], [1], [2]]], None)
    shard(tmp_path / "corpus/a.h5", data=np.arange(9))
    assert run("info", tmp_path / "zoo")[0] == run("show", tmp_path / "corpus", 0)[0] == 2
    assert run("verify", tmp_path / "zoo", "--features", ",".join(CAUSAL))[0] == 0
    assert "4 ⟦5 6 7 8 ⟧" in run("show", tmp_path / "corpus", 1, "--seq-len", 4)[1]


def test_failures_have_a_status_and_no_traceback(run, tmp_path):
    store = store_of(tmp_path / "s", ["some text"])
    assert run("verify", store.path)[0] == 0
    assert run("show", store.path, 1)[0] == 2
    assert run("info", tmp_path / "nothing")[0] == 1
    [path] = (tmp_path / "s").glob("*.h5")
    path.write_bytes(path.read_bytes().replace("some".encode("utf-16-le"), bytes(8)))
    done = command("verify", store.path)
    assert done.returncode == 1 and path.name in done.stderr and "Traceback" not in done.stderr


MARKUP = "<script>alert(1)</script>"
RECORDS = [
    {"prompt": f"Q{number}", "completion": "a" * 20 * number + "!", "id": f"d{number}", "w": number}
    for number in range(10)
]
RECORDS[1] |= {"prompt": MARKUP, "id": f"{MARKUP}\x1b[2J\nw: 7", "w": None}


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents") / "store"
    return store_of(folder, RECORDS, seq_len=None, keep_columns=["id", "w"])


def test_a_document_is_shown_with_its_columns_and_no_padding(run, documents):
    printed = run("show", documents.path, 0)[1]
    assert printed == f"{documents.show(0)}\n"
    assert printed.startswith(f"{documents.path}, document 0 of 10\n")
    assert printed.endswith('▶Q0⟦!<eos>⟧\n\nid: "d0"\nw: 0\n')


def test_the_datas_text_stays_text_in_a_terminal_and_a_notebook(documents):
    shown = documents.show(1)
    assert "\x1b" not in repr(shown) and re.findall("^w: .*", repr(shown), re.M) == ["w: null"]
    html = shown._repr_html_()
    assert "<script" not in html and html.count("&lt;script&gt;") == 2
    assert f"<mark>{'a' * 20}!&lt;eos&gt;</mark>" in html


def test_a_filtered_copy_says_that_it_counts_the_chosen_tokens(run, documents, tmp_path):
    printed = run("prepare", documents.path, "--out", tmp_path / "out", "--where", "w == 0")[1]
    assert "4 in after --where = 4 kept + 0 dropped" in printed


def test_a_packed_row_shows_the_columns_of_each_document(documents):
    rows = Dataset(documents).select([0, 2]).pack(50, "best-fit").store
    assert str(rows.show(0)).endswith('… 2 tokens of padding\n\nid: "d0" | "d2"\nw: 0 | 2')


def test_info_says_what_each_length_would_cut_and_pad(run, documents):
    lengths = Dataset(documents).lengths
    printed = run("info", documents.path)[1]
    assert "columns    id string, w int64" in printed
    assert f"min 4, median {sorted(lengths)[4]}," in printed
    assert f"max {lengths.max()}, rounded up" in printed
    with warnings.catch_warnings(action="ignore"):
        packed = Dataset(documents).pack(128, "none", "drop").store.info()["summary"]
    padding = packed["padding_tokens"] / (128 * packed["rows"])
    [line] = re.findall(r"^ +128 .*", printed, re.M)
    assert line.split()[1] == f"{(lengths > 128).mean():.1%}"
    assert f"{padding:.1%} padding" in line and "dropped" in line
    joined = json.loads(run("info", documents.path, documents.path, "--json")[1])
    assert joined["lengths"]["documents"] == 20


@pytest.mark.filterwarnings("ignore:.*in rows of")
@pytest.mark.parametrize(("flags", "unit"), [((), "documents"), (("--seq-len", 256), "rows")])
def test_every_command_takes_documents_and_packed_rows(run, documents, tmp_path, flags, unit):
    assert f" {unit} checked" in run("verify", documents.path, *flags)[1]
    assert f"\n{unit} " in run("info", documents.path, *flags)[1]
    assert run("report", documents.path, "--out", tmp_path / "a.html", *flags)[0] == 0
    page = (tmp_path / "a.html").read_text()
    assert "<script" not in page and "<td>&#34;d2&#34;</td>" in page
    assert ("Choosing a row length" in page) == (unit == "documents")
    assert ("Padding in a row" in page) == (unit == "rows")


def test_trace_gives_the_kept_columns_as_text(run, documents, tmp_path):
    (tmp_path / "state.json").write_text(json.dumps(Loader(Dataset(documents), 1).state_dict()))
    [sample] = h5store.trace(tmp_path / "state.json", documents, 2)
    assert sample["columns"] == {"id": '"d2"', "w": "2"}
    assert '\n  id: "d2"\n' in run("trace", tmp_path / "state.json", documents.path, "--step", 2)[1]


@pytest.mark.filterwarnings("ignore:.*torch.distributed")
def test_the_advice_for_a_distributed_checkpoint_works(documents, tmp_path, monkeypatch):
    from torch.distributed import checkpoint

    loader = Loader(Dataset(documents, with_index=True), 2, shuffle=True)
    batches = list(islice(loader, 3))
    checkpoint.save({"loader": loader}, checkpoint_id=tmp_path / "step-3", no_dist=True)
    with pytest.raises(h5store.StateError, match=r"torch\.distributed\.checkpoint") as error:
        h5store.trace(tmp_path / "step-3", documents, 2)
    monkeypatch.chdir(tmp_path)
    exec(textwrap.dedent(str(error.value).partition("\n")[2]), {})
    rows = [sample["row"] for sample in h5store.trace("state.json", documents, 2)]
    assert rows == batches[2]["index"].tolist()


def test_a_row_store_says_what_would_be_smaller(run, tmp_path):
    texts = [f"{number} " * 40 for number in range(300)]

    def advice(name, **settings):
        store = store_of(tmp_path / name, texts, **settings)
        return "".join(re.findall("^smaller .*", run("info", store.path)[1], re.M)), store

    def promised(text):
        return 1e3 * int(re.search(r"about (\d+) kB", text)[1])

    padded, _ = advice("padded", seq_len=1024, packing="none")
    plain, _ = advice("plain", seq_len=1024)
    nothing, compact = advice("compact", seq_len=1024, compact=True)
    nothing_either, documents = advice("documents", seq_len=None)
    assert ("without --seq-len" in padded, "--compact" in plain) == (True, True)
    assert nothing == nothing_either == ""
    assert promised(padded) == pytest.approx(documents.info()["bytes"], rel=0.2)
    assert promised(plain) == pytest.approx(compact.info()["bytes"], rel=0.05)
