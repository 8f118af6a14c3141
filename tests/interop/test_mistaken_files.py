"""Paths that name more, less or something else than was meant."""

import gzip
import shutil

import pytest
from made import document_schema, documents_of

import h5store
from h5store.numpy import Dataset, Loader, Mixture
from h5store.preprocess import import_tokens
from h5store.views.recipes import rebuild


@pytest.fixture
def folder(tmp_path):
    """Holds tokens.idx and tokens.bin, whose first document is empty."""
    h5store.export_tokens(documents_of(tmp_path / "docs", [[], [1, 2], [3]]), tmp_path / "pairs")
    return tmp_path / "pairs"


def copy_pair(folder, prefix):
    for suffix in (".idx", ".bin"):
        shutil.copy(folder / f"tokens{suffix}", folder / f"{prefix}{suffix}")


def test_a_folder_with_a_lost_index_is_refused(folder):
    shutil.copy(folder / "tokens.bin", folder / "more.bin")
    with pytest.raises(h5store.StoreError, match=r"more\.bin has no \.idx"):
        h5store.open(folder)
    assert len(h5store.open([folder / "tokens.idx"])) == 3


def test_training_and_validation_files_are_not_read_as_one(folder):
    copy_pair(folder, "train_text_document")
    copy_pair(folder, "val_text_document")
    with pytest.raises(h5store.UsageError, match="one store would mix them"):
        h5store.open(folder)


def test_token_files_in_a_subfolder_are_not_left_out(folder):
    (folder / "more").mkdir()
    copy_pair(folder, "more/tokens")
    with pytest.raises(h5store.UsageError, match="more holds token files too"):
        h5store.open(folder)
    with pytest.raises(h5store.UsageError, match="more holds token files too"):
        import_tokens(folder, folder.parent / "out", workers=1)
    assert len(import_tokens([folder / "*.idx", folder / "more"], folder.parent / "out")) == 6


def test_a_pair_that_is_named_by_both_files_does_not_repeat(folder):
    with pytest.raises(h5store.UsageError, match="named twice"):
        h5store.open(sorted(folder.iterdir()))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("part.csv.gz", gzip.compress(b"0,2")[:22], "is compressed"),
        ("meta.pkl", b"\x80\x04N.", "no file of token ids"),
        ("part.ds.loss", b"\0\1\1", "has 3 values, and .* has 2 ids"),
        ("label_mask.npy", b"\0\1", "its ids are not beside it"),
    ],
    ids=["compressed", "metadata", "loss mask", "lone mask"],
)
def test_files_beside_flat_ids_are_neither_imported_nor_lost(tmp_path, name, content, message):
    (tmp_path / "part.ds").write_bytes(b"\1\0\0\0")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(h5store.Error, match=message):
        import_tokens(tmp_path / "*", tmp_path / "out", dtype="uint16", eos_id=0, workers=1)


def test_a_joined_batch_of_empty_documents_says_how_to_leave_them_out(folder):
    documents = Dataset(folder, tokenizer="bytes", varlen=True)
    with pytest.raises(h5store.UsageError, match="tokens > 0"):
        Loader(documents, 1).peek()
    assert Loader(documents.where("tokens > 0"), 1).peek()["input_ids"].tolist() == [[1, 2]]


def test_more_epochs_than_a_run_can_hold_are_refused(folder):
    with pytest.raises(h5store.UsageError, match="These epochs"):
        Mixture({"only": folder}, epochs={"only": 1e30})


def test_files_of_two_types_ask_for_the_tokenizer_that_joins_them(folder):
    wide = documents_of(folder.parent / "wide", [[4, 5]], document_schema(dtype="uint32"))
    paths = [folder, h5store.export_tokens(wide, folder.parent / "int32")["path"]]
    with pytest.raises(h5store.UsageError, match="need tokenizer="):
        h5store.open(paths)
    joined = h5store.open(paths, tokenizer="bytes")
    stores = {store.fingerprint: store for store in map(h5store.open, paths)}
    with pytest.raises(h5store.StateError, match=r"^Open the stores as the run did.*--tokenizer"):
        rebuild(joined.recipe, stores)


def test_an_origin_that_is_spelt_from_another_folder_gets_its_stored_name(folder):
    with pytest.raises(h5store.UsageError, match=r"did you mean .*pairs.tokens\.idx"):
        Dataset(folder, tokenizer="bytes").without([("tokens.idx", 2)])


def flat_import(folder, names, path=""):
    """Each of the files holds the ids 1 and 0, or is their mask."""
    for name in names.split():
        (folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "in" / name).write_bytes(b"\0\1" if "mask" in name else b"\1\0\0\0")
    return import_tokens(folder / "in" / path, folder / "out", dtype="uint16", eos_id=0, workers=1)


@pytest.mark.parametrize(
    ("names", "path", "targets"),
    [
        ("a.bin x/a.bin x/y/a.bin", "**/*.bin", [2, 2, 2]),
        ("a.bin a.bin.gz ._a.bin .snapshot/a.bin", "", [2]),
        ("input_ids.npy loss_mask.npy", "input_ids.npy", [1]),
    ],
)
def test_an_import_takes_the_files_that_are_meant(tmp_path, names, path, targets):
    store = flat_import(tmp_path, names, path)
    assert [store[index]["loss_mask"].sum() for index in range(len(store))] == targets


@pytest.mark.parametrize(
    ("names", "path", "message"),
    [
        ("train.bin val.bin", "*.bin", "one store would mix them"),
        ("a.bin b.bin.zst", "", r"b\.bin\.zst is compressed"),
        ("a.ds b.ds.index", "", r"b\.ds is missing"),
        ("train_ids.bin train_loss_mask.bin", "", "no file of token ids"),
        ("token_ids_0.npy token_ids_1.npy labels_mask_0.npy", "", r"ids_1\.npy has none"),
    ],
)
def test_an_import_that_would_lose_or_add_something_is_refused(tmp_path, names, path, message):
    with pytest.raises(h5store.Error, match=message):
        flat_import(tmp_path, names, path)


def test_token_files_behind_links_are_not_left_out(folder, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/more").symlink_to(folder)
    with pytest.raises(h5store.UsageError, match="more holds token files too"):
        flat_import(tmp_path, "a.bin")
    (tmp_path / "in/b.bin").symlink_to("gone")
    with pytest.raises(h5store.StoreError, match=r"b\.bin is missing"):
        flat_import(tmp_path, "a.bin", "*.bin")
