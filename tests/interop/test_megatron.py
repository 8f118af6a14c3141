import json
import os
import pickle
import shutil
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made import read, store_of
from token_samples import DOCUMENTS, EOS, IDS, REAL, TEXTS, ids_of, megatron

import h5store
from h5store import StoreError, UsageError
from h5store.interop.token_files import store as token_store
from h5store.numpy import Dataset, Loader, Mixture


@pytest.fixture
def copied(tmp_path):
    for suffix in (".idx", ".bin"):
        shutil.copy(REAL / f"sentences{suffix}", tmp_path)
    return tmp_path / "sentences.idx"


@pytest.mark.parametrize("name", ["documents.idx", "sentences.idx", "sentences.bin", "sentences"])
def test_megatrons_own_files_give_their_documents(name):
    store = h5store.open(REAL / name)
    store.verify()
    assert ids_of(store) == DOCUMENTS
    assert store.origin(3) == [(str((REAL / name).with_suffix(".idx")), 4)]


def test_the_fingerprint_follows_the_content_and_not_the_place_or_the_tokenizer(copied):
    assert h5store.open(copied, tokenizer="bytes").fingerprint == "2a66311ae8670ed9"
    with open(copied.with_suffix(".bin"), "r+b") as file:
        file.write(b"x")
    assert h5store.open(copied).fingerprint != "2a66311ae8670ed9"


pytestmark = pytest.mark.filterwarnings("ignore:.*of the rows is padding")
SEQUENCE = st.lists(st.integers(0, 255), max_size=4)


@given(
    st.lists(st.lists(SEQUENCE, max_size=3), min_size=1, max_size=9),
    st.integers(1, 11),
    st.sampled_from(["<u2", "<i4"]),
    st.sampled_from([0, 99]),
)
def test_rows_hold_every_token_once_whatever_the_pages(
    tmp_path_factory, nested, seq_len, dtype, whole
):
    nested = [*nested[:1], [[7]], *nested[1:]]  # some documents are empty, but never all
    documents = [[token for sequence in document for token in sequence] for document in nested]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_store, "PAGE_DOCUMENTS", 2)
        patch.setattr(token_store, "is_scan", lambda numbers: len(numbers) > 3)
        patch.setattr(token_store, "_WHOLE_DOCUMENTS", sum(token_store._whole_sizes) + whole)
        patch.setattr(token_store, "SHARD_TOKENS", 5)
        path = megatron(tmp_path_factory.mktemp("megatron") / "a", nested, dtype)
        dataset = Dataset(path, tokenizer="bytes")
        assert ids_of(dataset.store) == documents
        for packed in (dataset.pack(seq_len, "best-fit"), dataset.pack(seq_len, seed=1)):
            [tokens] = read(packed.store).sequences
            assert sorted(tokens.ids) == sorted(token for ids in documents for token in ids)
        assert dataset.lengths.tolist() == [len(ids) for ids in documents]
        rows = h5store.open(path, seq_len=seq_len)
        samples = [rows[number] for number in range(len(rows))]
        origins = [line for number in range(len(rows)) for _, line in rows.origin(number)]
    ids, starts = (
        np.concatenate([row[name][: row["length"]] for row in samples])
        for name in ("input_ids", "doc_start")
    )
    parts = [part.tolist() for part in np.split(ids, np.flatnonzero(starts)[1:])]
    assert parts == [ids for ids in documents if ids]
    assert {number + 1 for number, ids in enumerate(documents) if ids} <= set(origins)


@pytest.mark.parametrize("packing", ["concat", "best-fit", "none"])
def test_batches_equal_those_of_the_same_text_prepared(tmp_path, packing):
    prepared = Dataset(store_of(tmp_path / "store", TEXTS, seq_len=None))
    in_place = Dataset(REAL / "sentences.idx", tokenizer="bytes")
    batches = [
        list(Loader(documents.pack(48, packing, overlong="split"), 2, shuffle=True))
        for documents in (prepared, in_place)
    ]
    np.testing.assert_equal(*batches)


def test_a_window_shuffles_one_big_file_a_part_at_a_time_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(token_store, "SHARD_TOKENS", 2048)
    path = megatron(tmp_path / "a", [[[number % 256, EOS]] for number in range(4096)])

    def loader():
        dataset = Dataset(path, tokenizer="bytes", with_index=True)
        return Loader(dataset, 256, shuffle=True, shuffle_window=1)

    whole = np.concatenate([batch["index"] for batch in loader()])
    assert sorted(whole) == list(range(4096))
    assert [len(set(part // 1024)) for part in np.split(whole, 4)] == [1, 1, 1, 1]
    first, resumed = loader(), loader()
    list(islice(first, 5))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert next(iter(resumed))["index"].tolist() == whole[5 * 256 : 6 * 256].tolist()


def test_a_state_is_traced_to_the_documents_of_the_file(run, tmp_path):
    path = REAL / "documents.idx"
    loader = Loader(Dataset(path).pack(50, "concat"), 1)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    printed = run("trace", tmp_path / "state.json", path, "--step", 0, "--tokenizer", "bytes")[1]
    assert f"{path}, lines 1, 2\n  | {TEXTS[0]}<eos>Salt, flo\n" in printed


def test_padding_and_mixing_ask_for_the_tokenizer(tmp_path):
    bare = Dataset(REAL / "documents.idx")
    own = Dataset(store_of(tmp_path / "store", TEXTS, seq_len=None))
    assert next(iter(Loader(bare.pack(16, "concat"), 1)))["input_ids"].tolist() == [IDS[:16]]
    for attempt in (
        lambda: next(iter(Loader(bare, 2))),
        lambda: bare.pack(16, "best-fit"),
        lambda: Mixture({"a": bare, "b": own}, {"a": 1, "b": 1}),
        lambda: bare.without("tokens > 50"),
    ):
        with pytest.raises(UsageError, match="tokenizer="):
            attempt()
    named = Dataset(REAL / "documents.idx", tokenizer="bytes")
    mixture = Mixture({"a": named, "b": own}, {"a": 1, "b": 1})
    assert next(iter(Loader(mixture, 2)))["input_ids"].tolist() == [DOCUMENTS[0]] * 2
    with pytest.raises(UsageError, match="tokenizer= is for Megatron"):
        h5store.open(own.store.path, tokenizer="bytes")


def test_a_pickled_store_reads_the_same():
    store = pickle.loads(pickle.dumps(h5store.open(REAL, tokenizer="bytes")))
    assert ids_of(store) == DOCUMENTS * 2
    assert store.decode(DOCUMENTS[3]) == "Café au lait<eos>"


@pytest.mark.parametrize("suffix", [".idx", ".bin"])
@pytest.mark.parametrize("change", [-8, -1, 4])
def test_a_file_of_another_size_is_refused(copied, suffix, change):
    path = copied.with_suffix(suffix)
    os.truncate(path, path.stat().st_size + change)
    with pytest.raises(StoreError, match=path.name):
        h5store.open(copied)


def test_a_damaged_index_never_gives_other_tokens(copied):
    whole = copied.read_bytes()
    for place in range(len(whole)):
        copied.write_bytes(whole[:place] + bytes([whole[place] ^ 0x40]) + whole[place + 1 :])
        with pytest.raises(StoreError, match=r"sentences\.idx"):
            ids_of(h5store.open(copied))


@pytest.mark.parametrize("damage", ["cut", "rewritten"])
def test_a_file_that_changes_while_it_is_read_is_an_error(copied, damage):
    store, path = h5store.open(copied), copied.with_suffix(".bin")
    store[0]
    path.write_bytes(path.read_bytes()[:100] if damage == "cut" else bytes(4 * len(IDS)))
    os.utime(path, (0, 0))
    with pytest.raises(StoreError, match=r"sentences\.bin (was cut short|has changed)"):
        store[4]


@pytest.mark.parametrize(
    ("token", "tokenizer", "dtype"),
    [(257, "bytes", "<u2"), (-1, None, "<i4"), (2**32, None, "<i8")],
)
def test_an_id_that_cannot_be_right_names_its_document(tmp_path, token, tokenizer, dtype):
    path = megatron(tmp_path / "a", [[[1, 2]], [[3], [token]]], dtype)
    store = h5store.open(path, tokenizer=tokenizer)
    byte = 3 * np.dtype(dtype).itemsize
    for attempt in (lambda: store[1], store.verify):
        with pytest.raises(StoreError, match=f"a.bin, document 2: {token} is .*at byte {byte}"):
            attempt()


def test_info_and_verify_say_that_there_are_no_checksums(run):
    for name in ("info", "verify"):
        status, printed, _ = run(name, REAL / "documents.idx")
        assert (status, "no checksums" in printed) == (0, True)
    assert "min 14, median 37" in run("info", REAL / "documents.idx")[1]
    assert "▶⟦Salt, flour" in run("show", REAL / "documents.idx", 1, "--tokenizer", "bytes")[1]
