import json

import h5py
import numpy as np
import pytest
import torch
from made import command, numbers, store_of
from zoo import CAUSAL, VSL, counting, folder_of, llava_folder, shard

import h5store
from h5store import StoreError, UsageError
from h5store.interop.modelzoo import converting
from h5store.loaders import HDF5Dataset
from h5store.modelzoo import export_store, import_store

TEXTS = ["abc", "defghij", "k", "lmnopqrstuvwxyz, and on", "12345"]
STORES = {
    "concat": (TEXTS, {}),
    "best-fit": (TEXTS, {"packing": "best-fit"}),
    "none": (TEXTS, {"packing": "none"}),
    "completion": ([{"prompt": "ask ", "completion": text[:5]} for text in TEXTS], {}),
    "preference": ([{"prompt": "q ", "chosen": text[:9], "rejected": "no"} for text in TEXTS], {}),
}


def whole(path, style):
    dataset = HDF5Dataset(path, style)
    return dataset.collate([dataset[i] for i in range(len(dataset))])


@pytest.mark.parametrize("kind", STORES)
def test_export_then_import_keeps_every_token_and_target(tmp_path, kind):
    records, settings = STORES[kind]
    store = store_of(tmp_path / "store", records, **settings)
    export_store(store, tmp_path / "zoo")
    back = import_store(tmp_path / "zoo", tmp_path / "back")
    torch.testing.assert_close(whole(back, "shifted"), whole(store, "shifted"))
    expected = whole(store, "hf")
    for name in expected:
        if name.endswith("labels"):
            expected[name][:, 0] = -100  # nothing predicts a row's first token
    torch.testing.assert_close(whole(back, "hf"), expected)


def test_an_export_is_what_model_zoos_readers_expect(tmp_path):
    store = store_of(tmp_path / "store", ["abc", "d"], packing="best-fit", seq_len=8)
    export_store(store, tmp_path / "zoo")
    [path] = (tmp_path / "zoo").glob("*.h5")
    with h5py.File(path) as file:
        assert (file.attrs["n_examples"], file["data"].dtype) == (1, np.int32)
        assert file["data"][0].tolist() == [
            [97, 98, 99, 256, 100, 256, 256, 256],
            [1, 1, 1, 0, 1, 0, 0, 0],
            [98, 99, 256, 100, 256, 256, 256, 256],
            [3, 2, 1, 0, 1, 0, 0, 0],
            [0, 1, 2, 3, 0, 1, 0, 0],
        ]
    params = json.loads((tmp_path / "zoo/data_params.json").read_text())
    assert (params["features"], params["processing"]["pad_id"]) == (VSL, 256)


@pytest.mark.parametrize(
    "kind", ["pretrain", "chat", "vsl_pretrain", "vsl_finetune", "dpo", "llava"]
)
def test_import_then_export_gives_sample_shards_back(zoo_samples, tmp_path, kind):
    folder = zoo_samples / kind
    export_store(import_store(folder, tmp_path / "store"), tmp_path / "zoo")
    with h5py.File(tmp_path / "zoo/output_chunk_0.h5") as file:
        for name, expected in np.load(folder / "expected.npz").items():
            assert file[name][:].tolist() == expected.tolist()


def test_many_shards_keep_their_order_when_sorted_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(converting, "_SHARD_TOKENS", 16)
    store = export_store(folder_of(tmp_path / "a", counting(25)), tmp_path / "b")
    assert store.info()["shards"] == 13
    assert [store[i]["input_ids"][0] for i in range(25)] == list(range(25))


def test_an_import_keeps_several_images_a_row(tmp_path):
    paths = [["a.png"], [], ["b.png", "a.png"]]
    store = import_store(llava_folder(tmp_path / "zoo", paths), tmp_path / "store")
    again = export_store(store, tmp_path / "again")
    assert [store.images(i) for i in range(3)] == [again.images(i) for i in range(3)] == paths
    assert again[0]["img_data_loc"].tolist() == [[1, 2, 3, 4], [12] * 4]


@pytest.mark.parametrize("value", [5, -100, 70_000])
def test_an_import_narrows_its_storage_only_where_every_value_fits(tmp_path, value):
    data = counting(3, width=64)
    data[2, 2, 7] = value
    store = import_store(folder_of(tmp_path / "zoo", data), tmp_path / "store")
    assert (store.info()["fields"][2]["dtype"] == "uint16") == (value == 5)
    found = np.array([list(store[i].values()) for i in range(3)])
    np.testing.assert_array_equal(found, data)


def test_an_imported_corpus_takes_the_length_that_it_was_cut_to(tmp_path):
    shard(tmp_path / "zoo/a.h5", data=np.arange(20))
    import_store(tmp_path / "zoo", tmp_path / "store", seq_len=4)
    assert h5store.open(tmp_path / "store", seq_len=4)[1]["input_ids"].tolist() == [4, 5, 6, 7, 8]
    with pytest.raises(UsageError):
        h5store.open(tmp_path / "store", seq_len=5)


@pytest.mark.parametrize("convert", [import_store, export_store])
def test_a_result_is_replaced_only_when_asked_and_only_by_a_whole_one(tmp_path, convert):
    out = tmp_path / "results/out"
    convert(folder_of(tmp_path / "a", counting(3)), out)
    other = h5store.open(folder_of(tmp_path / "b", counting(5), shard_rows=2))
    with pytest.raises(StoreError, match="overwrite"):
        convert(other, out)
    before = sorted(out.parent.rglob("*"))
    (tmp_path / "b/output_chunk_0002.h5").rename(tmp_path / "aside")
    with pytest.raises(StoreError, match="0002"):
        convert(other, out, overwrite=True)
    assert (len(h5store.open(out)), sorted(out.parent.rglob("*"))) == (3, before)
    (tmp_path / "aside").rename(tmp_path / "b/output_chunk_0002.h5")
    assert len(convert(other, out, overwrite=True)) == 5
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("convert", [import_store, export_store])
def test_overwrite_spares_what_h5store_did_not_write(tmp_path, convert):
    folder = folder_of(tmp_path / "zoo", counting(3))
    with pytest.raises(h5store.Error, match="Choose another"):
        convert(folder, folder, overwrite=True)
    assert len(list(folder.iterdir())) == 2


def test_other_stores_are_refused(tmp_path):
    store = numbers(tmp_path / "store", 3)
    with pytest.raises(UsageError, match="native store already"):
        import_store(store, tmp_path / "out")
    with pytest.raises(UsageError, match="custom rows"):
        export_store(store, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_commands_convert_both_ways(tmp_path):
    folder_of(tmp_path / "a", counting(3), None)
    done = command("import", "a", "--out", "b", "--features", ",".join(CAUSAL), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    done = command("export", "b", "--to", "modelzoo", "--out", "c", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    np.testing.assert_equal(list(h5store.open(tmp_path / "c")[2].values()), list(counting(3)[2]))
