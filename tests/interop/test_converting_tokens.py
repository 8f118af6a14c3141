import gzip
import shutil
import struct

import loky
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made import store_of
from token_samples import DOCUMENTS, EOS, IDS, REAL, TEXTS, ids_of, megatron

import h5store
from h5store import StoreError, UsageError, export_tokens
from h5store.interop.token_files import exporting, flat
from h5store.interop.token_files import store as token_store
from h5store.interop.token_files.finding import open_token_files
from h5store.modelzoo import export_store
from h5store.preprocess import import_tokens, prepare
from h5store.preprocess.run import executors

REPLIES = [{"prompt": "Hi", "completion": "yo"}] * 2


def raw(path, dtype="<u2", head=b"", ids=IDS):
    path.write_bytes(head + np.array(ids, dtype).tobytes())
    return path


def llmc(magic, version, tokens=None):
    return struct.pack("<3i", magic, version, tokens or len(IDS)).ljust(1024, b"\0")


def npy(path, values):
    np.save(path, values)
    return path


FILES = {
    "megatron": lambda _: (REAL / "sentences.idx", {}),
    "megatron, both files": lambda _: (REAL / "documents.*", {}),
    "datatrove": lambda _: (REAL / "plain.ds*", {}),
    "nanoGPT": lambda tmp: (raw(tmp / "train.bin"), {"dtype": "uint16", "eos_id": EOS}),
    "npy": lambda tmp: (npy(tmp / "a.npy", np.array(IDS, ">i8")), {}),
    "OLMo": lambda tmp: (raw(tmp / "part-0.npy", "<u4"), {"dtype": np.uint32}),
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return store_of(tmp_path_factory.mktemp("texts") / "store", TEXTS, seq_len=None)


@pytest.mark.parametrize("kind", FILES)
def test_an_import_equals_the_same_text_prepared(tmp_path, prepared, kind):
    path, options = FILES[kind](tmp_path)
    store = import_tokens(path, tmp_path / "out", tokenizer="bytes", workers=1, **options)
    store.verify()
    assert ids_of(store) == DOCUMENTS
    assert store.fingerprint == prepared.fingerprint
    assert store.origin(2)[0][1] == 3


def test_a_large_import_or_copy_runs_in_processes_and_gives_the_same(
    tmp_path, prepared, monkeypatch
):
    submitted, submit = [], loky.ProcessPoolExecutor.submit

    def noting_submit(pool, task):
        submitted.append(task)
        return submit(pool, task)

    monkeypatch.setattr(loky.ProcessPoolExecutor, "submit", noting_submit)
    monkeypatch.setattr(executors, "_LITTLE_PYTHON_BYTES", 0)
    paths = [REAL / "sentences.idx", REAL / "plain.ds", npy(tmp_path / "a.npy", IDS)]
    imported = import_tokens(paths, tmp_path / "imported", tokenizer="bytes", workers=2)
    assert ids_of(imported) == 3 * DOCUMENTS
    copied = prepare(prepared, tmp_path / "copied", compress=True, workers=2)
    assert copied.fingerprint == prepared.fingerprint
    assert submitted.count(int) == 2 and len(submitted) >= 4  # `int` starts a pool


def test_datatroves_loss_mask_is_kept(tmp_path):
    store = import_tokens(REAL / "masked.ds", tmp_path, workers=1)
    assert ids_of(store) == DOCUMENTS
    assert store[1]["loss_mask"].tolist() == [0, 0, 0] + [1] * 17


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30).filter(lambda ids: 0 in ids))
def test_a_flat_file_is_cut_after_each_eos_whatever_the_blocks(tmp_path_factory, ids):
    path = raw(tmp_path_factory.mktemp("flat") / "a.bin", ids=ids)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat, "_SCAN_TOKENS", 4)
        [store] = open_token_files([str(path)], None, "uint16", 0)
        documents = ids_of(store)
    expected = np.split(ids, np.flatnonzero(np.array(ids[:-1]) == 0) + 1)
    assert documents == [part.tolist() for part in expected]


def test_parts_and_workers_write_the_same_store(tmp_path, monkeypatch):
    monkeypatch.setattr(flat, "_SCAN_TOKENS", 32)
    monkeypatch.setattr(token_store, "SHARD_TOKENS", 64)
    path, options = raw(tmp_path / "a.bin"), {"dtype": "uint16", "eos_id": EOS, "workers": 1}
    assert import_tokens(path, tmp_path / "parts", part="0/2", **options) is None
    store = import_tokens(path, tmp_path / "parts", part="1/2", **options)
    assert (ids_of(store), store.info()["shards"]) == (DOCUMENTS, 3)
    monkeypatch.undo()
    both = import_tokens([path, REAL / "plain.ds"], tmp_path / "both", **options | {"workers": 2})
    assert ids_of(both) == DOCUMENTS * 2


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (lambda path: raw(path), {"eos_id": EOS}, "Pass --dtype"),
        (lambda path: raw(path), {"tokenizer": "bytes"}, "Pass --dtype"),
        (lambda path: raw(path), {"dtype": "uint16"}, "as --eos-id"),
        (lambda path: raw(path), {"dtype": "float32"}, "--dtype is one of"),
        (lambda path: raw(path), {"dtype": "uint16", "eos_id": 2**16}, "cannot hold"),
        (lambda path: raw(path, head=b"x"), {"dtype": "uint16", "eos_id": EOS}, "cut short"),
        (lambda path: raw(path, ids=[]), {"dtype": "uint16", "eos_id": EOS}, "no tokens"),
        (
            lambda path: raw(path, ids=[1, 300, EOS]),
            {"dtype": "uint16", "tokenizer": "bytes"},
            "300",
        ),
        (lambda path: raw(path, head=llmc(20240520, 1), ids=IDS[1:]), {"eos_id": EOS}, "header"),
        (lambda path: raw(path, head=llmc(20240520, 2)), {"eos_id": EOS}, "version 2"),
        (lambda path: npy(path, np.ones((2, 2), int)), {"eos_id": 1}, "shape"),
        (lambda path: npy(path, np.array([{}])), {"eos_id": 1}, "object"),
        (lambda path: npy(path, np.ones(2, "u2")), {"dtype": "uint32", "eos_id": 1}, "uint16, not"),
    ],
)
def test_what_cannot_be_known_or_is_wrong_is_an_error(tmp_path, write, options, message):
    with pytest.raises(h5store.Error, match=message):
        import_tokens(write(tmp_path / "a.npy"), tmp_path / "out", workers=1, **options)
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize(
    ("written", "dtype", "eos_id", "message"),
    [
        ("<u4", "uint16", EOS, "wider than uint16. Pass --dtype uint32"),
        ("<u2", "uint32", EOS, "narrower. Pass --dtype uint16"),
        ("<u4", "uint32", 9, "The id 9 is nowhere.*--eos-id -1"),
    ],
)
def test_a_wrong_type_or_eos_is_refused(tmp_path, written, dtype, eos_id, message):
    path = raw(tmp_path / "a.bin", written, ids=2 * IDS)
    with pytest.raises(UsageError, match=message):
        import_tokens(path, tmp_path / "out", dtype=dtype, eos_id=eos_id, workers=1)


def test_a_file_without_an_eos_is_one_document_on_request(run, tmp_path):
    line = "import", raw(tmp_path / "a.bin"), "--out", tmp_path / "out", "--dtype", "uint16"
    status, _, said = run(*line, "--eos-id", -1)
    assert (status, "the documents of 1 token file" in said) == (0, True)
    assert ids_of(h5store.open(tmp_path / "out")) == [IDS]


@pytest.mark.parametrize(("dtype", "magic"), [("<u2", (20240520, 1)), ("<u4", (20240801, 7))])
@given(st.lists(st.integers(0, 3), min_size=1, max_size=30).filter(lambda ids: 0 in ids))
def test_a_file_of_llm_c_is_cut_before_each_delimiter(tmp_path_factory, dtype, magic, ids):
    path = raw(tmp_path_factory.mktemp("llmc") / "a.bin", dtype, llmc(*magic, len(ids)), ids)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat, "_SCAN_TOKENS", 4)
        [store] = open_token_files([str(path)], None, None, 0)
        documents = ids_of(store)
    expected = np.split(ids, np.flatnonzero(np.array(ids[1:]) == 0) + 1)
    assert documents == [part.tolist() for part in expected]


def masks_of(store):
    return [document["loss_mask"].tolist() for document in store]


@pytest.mark.parametrize("named", ["", "input_ids.npy", "*"])
def test_olmos_padded_examples_keep_their_mask_and_their_own_padding(tmp_path, named):
    rows = [[20, 21, 22, 0, 1, 1], [23, 24, 25, 26, 27, 28], [29, 30, 0, 1, 1, 1]]
    masks = [[0, 0, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1], [0, 1, 1, 0, 0, 0]]
    (tmp_path / "in").mkdir()
    (
        raw(tmp_path / "in/input_ids.npy", ids=rows),
        raw(tmp_path / "in/label_mask.npy", "?", ids=masks),
    )
    store = import_tokens(tmp_path / "in" / named, tmp_path / "out", dtype="uint16", eos_id=0)
    assert (ids_of(store), masks_of(store)) == (rows, masks)


def test_olmos_chats_end_where_their_table_says_and_not_after_each_reply(tmp_path):
    (tmp_path / "in").mkdir()
    raw(tmp_path / "in/token_ids_part_0000.npy", "<u4", ids=[20, 21, 9, 22, 23, 9, 24, 25, 9])
    raw(tmp_path / "in/labels_mask_part_0000.npy", "?", ids=3 * [0, 1, 1])
    (tmp_path / "in/token_ids_part_0000.csv.gz").write_bytes(gzip.compress(b"0,6\n6,9\n"))
    store = import_tokens(tmp_path / "in/*", tmp_path / "out", dtype="uint32")
    assert ids_of(store) == [[20, 21, 9, 22, 23, 9], [24, 25, 9]]
    assert masks_of(store) == [2 * [0, 1, 1], [0, 1, 1]]


@pytest.mark.parametrize("named", ["", "*"])
def test_what_idle_tasks_and_the_merger_of_datatrove_leave_is_passed_over(tmp_path, named):
    (folder := tmp_path / "in").mkdir()
    for path in REAL.glob("plain.ds*"):
        shutil.copy(path, folder)
    (folder / "idle.ds").touch(), (folder / "idle.ds.index").touch()
    shutil.copy(REAL / "plain.ds.metadata", folder / "all.ds.metadata")
    megatron(folder / "idle", [])
    assert ids_of(import_tokens(folder / named, tmp_path / "out")) == DOCUMENTS
    megatron(folder / "busy", [[[1, 2]]])
    assert ids_of(h5store.open(folder)) == [[1, 2]]


def test_datatroves_files_without_an_index_are_cut_at_the_eos(tmp_path):
    for suffix in ("", ".loss", ".metadata"):
        shutil.copy(REAL / f"masked.ds{suffix}", tmp_path)
    with pytest.raises(StoreError, match=r"masked\.ds\.index is missing.*--eos-id"):
        import_tokens(tmp_path / "masked.ds", tmp_path / "out", tokenizer="bytes")
    store = import_tokens(tmp_path / "masked.ds", tmp_path / "out", eos_id=EOS)
    assert ids_of(store) == DOCUMENTS
    assert masks_of(store) == masks_of(import_tokens(REAL / "masked.ds", tmp_path / "indexed"))


def test_ctrl_c_says_how_to_go_on(run, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("h5store.preprocess.api.prepare", interrupt)
    status, _, said = run("import", REAL / "plain.ds", "--out", tmp_path)
    assert (status, "Run the same command again" in said) == (130, True)


@pytest.mark.parametrize(
    ("ids", "other", "said"),
    [
        ("train.bin", "val.bin", "would mix them"),
        ("shard0.bin", "devSet.bin", "would mix them"),
        ("input_ids.npy", "labels.npy", "labels.npy is no file of token ids"),
    ],
)
def test_a_folder_with_validation_tokens_or_labels_is_not_imported_whole(
    tmp_path, ids, other, said
):
    raw(tmp_path / ids), raw(tmp_path / other)
    with pytest.raises(UsageError, match=said):
        import_tokens(tmp_path, tmp_path / "out", dtype="uint16", eos_id=EOS)


def test_a_datatrove_file_cut_in_half_is_not_taken_for_a_narrower_one(tmp_path):
    for path in REAL.glob("masked.ds*"):
        shutil.copy(path, tmp_path)
    (tmp_path / "masked.ds").write_bytes((REAL / "masked.ds").read_bytes()[: 2 * len(IDS)])
    with pytest.raises(StoreError, match="cut short"):
        import_tokens(tmp_path / "masked.ds", tmp_path / "out")


@pytest.mark.parametrize("seq_len", [None, 16])
def test_an_export_has_the_bytes_that_megatron_writes(tmp_path, monkeypatch, seq_len):
    monkeypatch.setattr(exporting, "_BLOCK_TOKENS", 41)
    store = store_of(tmp_path / "store", TEXTS, seq_len=seq_len)
    written = export_tokens(store, tmp_path / "out")
    assert (written["documents"], written["tokens"]) == (5, len(IDS))
    for suffix in ("idx", "bin"):
        expected = (REAL / f"documents.{suffix}").read_bytes()
        assert (tmp_path / f"out/tokens.{suffix}").read_bytes() == expected
    export_tokens(store, tmp_path / "out", "bin", overwrite=True)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["tokens.bin"]
    assert np.fromfile(tmp_path / "out/tokens.bin", "<u2").tolist() == IDS


def test_wide_ids_and_empty_documents_come_back(tmp_path):
    path = megatron(tmp_path / "a", [[[70_000], [2]], [], [[3]], []], "<i4")
    assert export_tokens(path, tmp_path / "out")["dtype"] == "int32"
    assert ids_of(h5store.open(tmp_path / "out")) == [[70_000, 2], [], [3], []]


@pytest.mark.parametrize("to", ["megatron", "bin"])
@pytest.mark.parametrize("seq_len", [None, 16])
def test_a_loss_mask_is_lost_only_on_request(run, tmp_path, to, seq_len):
    store = store_of(tmp_path / "store", REPLIES, seq_len=seq_len)
    line = "export", store.path, "--to", to, "--out", tmp_path / "out"
    status, _, message = run(*line)
    assert (status, "--drop-loss-mask" in message) == (2, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["store", "store.jsonl"]
    assert "2 documents, 10 tokens as uint16" in run(*line, "--drop-loss-mask")[1]


def test_an_export_says_what_else_it_loses(tmp_path):
    records = [{"text": "one", "id": 1}]
    store = store_of(tmp_path / "a", records, seq_len=None, keep_columns=["id"])
    with pytest.warns(UserWarning, match="no columns: id"):
        export_tokens(store, tmp_path / "b")
    path = megatron(tmp_path / "c", [[[1, EOS]], [[2, 3]]])
    with pytest.warns(UserWarning, match="1 of 2 documents do not end in the EOS"):
        export_tokens(h5store.open(path, tokenizer="bytes"), tmp_path / "d", "bin")
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    with pytest.raises(UsageError, match="only text documents"):
        export_tokens(store_of(tmp_path / "e", pairs), tmp_path / "f")


def test_an_export_replaces_only_an_export(tmp_path, prepared):
    export_tokens(prepared, tmp_path / "out")
    with pytest.raises(StoreError, match="Pass overwrite"):
        export_tokens(prepared, tmp_path / "out")
    (tmp_path / "out/notes.txt").touch()
    with pytest.raises(StoreError, match="which no export wrote"):
        export_tokens(prepared, tmp_path / "out", overwrite=True)


def test_model_zoo_gets_documents_packed_as_prepare_packs_them(run, tmp_path, prepared):
    expected = export_store(store_of(tmp_path / "rows", TEXTS), tmp_path / "a")
    status, _, message = run("export", prepared.path, "--out", tmp_path / "b")
    assert (status, "--seq-len" in message) == (2, True)
    assert run("export", prepared.path, "--out", tmp_path / "b", "--seq-len", 16)[0] == 0
    np.testing.assert_equal(list(h5store.open(tmp_path / "b")), list(expected))


def test_the_command_imports_and_refuses_flags_of_other_formats(run, tmp_path):
    line = "import", raw(tmp_path / "a.bin"), "--out", tmp_path / "out", "--workers", 1
    assert run(*line, "--eos-id", EOS)[0] == run(*line, "--features", "a")[0] == 2
    status, printed, _ = run(*line, "--eos-id", EOS, "--dtype", "uint16", "--compress")
    assert (status, "5 in 1 shard" in printed) == (0, True)
    assert ids_of(h5store.open(tmp_path / "out")) == DOCUMENTS
