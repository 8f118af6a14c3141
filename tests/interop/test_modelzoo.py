import fcntl
import json
import os
import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from zoo import CAUSAL, LLAVA, counting, folder_of, llava_folder, shard

import h5store
from h5store import StoreError, UsageError
from h5store.modelzoo import import_store

KINDS = "pretrain finetune chat vsl_pretrain vsl_finetune dpo llava mlm corpus".split()  # noqa: SIM905

GZIP = {"compression": "gzip", "chunks": (1, 3, 8)}


def firsts(store):
    return [int(store[i]["input_ids"][0]) for i in range(len(store))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("imported", [False, True])
def test_sample_shards_equal_what_model_zoos_reader_returns(zoo_samples, tmp_path, kind, imported):
    folder, seq_len = zoo_samples / kind, 64 if kind == "corpus" else None
    store = h5store.open(folder, seq_len=seq_len)
    store = import_store(folder, tmp_path, seq_len=seq_len) if imported else store
    store.verify()
    expected = dict(np.load(folder / "expected.npz"))
    assert len(store) == len(expected["data"])
    if kind == "corpus":
        assert np.array_equal([store[i]["input_ids"] for i in range(32)], expected["data"])
        return
    names = json.loads((folder / "data_params.json").read_text())["features"]
    for i in range(len(store)):
        stored = [*expected["data"][i], *(expected["labels"][i] if kind == "mlm" else ())]
        wanted = dict(zip(names, stored, strict=True))
        if kind == "llava":
            wanted |= {name: expected[name][i] for name in ("img_data_loc", "has_img")}
            paths = [path.decode() for path in expected["img_path"][i] if path != b"None"]
            assert store.images(i) == paths
        np.testing.assert_equal(store[i], wanted)
        assert store[i][names[0]].dtype == np.int32


def test_shards_are_sorted_as_text_whatever_the_order_of_the_folders(tmp_path):
    for start, name in enumerate(["b/x_2.h5", "b/x_10.h5", "a/z.h5", "a/inner/y.h5"]):
        shard(tmp_path / name, data=counting(2, start=10 * start))
    shard(tmp_path / "b/x_11.h5", data=counting(0))
    store = h5store.open([tmp_path / "b", tmp_path / "a"], features=CAUSAL)
    assert firsts(store) == [20, 21, 10, 11, 0, 1]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.integers(1, 7))
def test_corpus_rows_cross_the_edges_of_shards(tmp_path_factory, sizes, seq_len):
    folder, tokens = tmp_path_factory.mktemp("corpus"), np.arange(sum(sizes) + 8, dtype="u2")
    for number, part in enumerate(np.split(tokens, np.cumsum(sizes))):
        shard(folder / f"{number}.h5", data=part)
    store = h5store.open(folder, seq_len=seq_len)
    assert len(store) == store.shards.sizes.sum() == (len(tokens) - 1) // seq_len
    for i in range(len(store)):
        assert store[i]["input_ids"].tolist() == list(range(i * seq_len, (i + 1) * seq_len + 1))


@pytest.mark.parametrize(
    "options", [{}, {"compression": "lzf"}, {"chunks": (3, 2, 5)}, GZIP, GZIP | {"shuffle": True}]
)
@pytest.mark.parametrize("dtype", ["u2", "i8", ">i4"])
def test_any_storage_of_whole_numbers_is_read(tmp_path, options, dtype):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=counting(7).astype(dtype), **options)
        file["unrelated"] = [0.5]
    assert firsts(h5store.open(tmp_path, features=CAUSAL)) == list(range(7))


def test_image_paths_may_have_a_fixed_width(tmp_path):
    paths = np.array([["é.png".encode(), b"None"]])
    shard(tmp_path / "a.h5", data=np.zeros((1, 5, 4), "i4"), img_path=paths)
    assert h5store.open(tmp_path, features=LLAVA).images(0) == ["é.png"]


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (None, {}, "features=.*input_ids,attention_mask,labels"),
        (None, {"features": ["a", "b"]}, "have 3 features"),
        (None, {"features": "abc"}, "a list of names"),
        (None, {"features": ["a", "a", "b"]}, "must differ"),
        (CAUSAL, {"features": ["a", "b", "c"]}, "data_params.json says"),
        (CAUSAL, {"seq_len": 4}, "have 8 tokens, not 4"),
        (CAUSAL, {"cache_dir": "unused"}, "h5store import"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, monkeypatch, features, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        h5store.open(folder_of(tmp_path / "zoo", counting(2), features), **options)


def test_a_corpus_needs_a_length_that_it_can_fill(tmp_path):
    shard(tmp_path / "a.h5", data=np.arange(8))
    with pytest.raises(UsageError, match="seq_len="):
        h5store.open(tmp_path)
    with pytest.raises(UsageError, match="too few"):
        h5store.open(tmp_path, seq_len=8)


def test_remote_shards_are_refused(tmp_path):
    import fsspec

    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe(f"{url}/a.h5", b"data")
    with pytest.raises(UsageError, match="only from a file system"):
        h5store.open(url)


@pytest.mark.parametrize("other", [counting(2, width=4), counting(2).astype("i8")])
def test_shards_of_different_shapes_or_types_are_refused(tmp_path, other):
    shard(folder_of(tmp_path, counting(2)) / "z.h5", data=other)
    with pytest.raises(StoreError, match=r"0000\.h5 and .*z\.h5"):
        h5store.open(tmp_path)


@pytest.mark.parametrize("text", ["{", "[]", '{"features": 3}', '{"features": ["a", "b", "c d"]}'])
def test_a_damaged_params_file_is_an_error(tmp_path, text):
    (folder_of(tmp_path, counting(2)) / "data_params.json").write_text(text)
    with pytest.raises(StoreError):
        h5store.open(tmp_path)


def test_the_fingerprint_survives_a_move_and_notices_one_token(tmp_path):
    data = counting(20)
    before = h5store.open(folder_of(tmp_path / "a", data)).fingerprint
    assert h5store.open(shutil.move(tmp_path / "a", tmp_path / "b")).fingerprint == before
    data[11, 0, 3] += 1
    assert h5store.open(folder_of(tmp_path / "c", data)).fingerprint != before


@pytest.mark.parametrize("read_before", [False, True])
def test_a_shard_that_goes_or_changes_is_an_error(tmp_path, read_before):
    store = h5store.open(folder_of(tmp_path, counting(6), shard_rows=2))
    if read_before:
        firsts(store)
    (tmp_path / "output_chunk_0000.h5").unlink()
    shard(tmp_path / "output_chunk_0001.h5", data=counting(2, start=50))
    os.utime(tmp_path / "output_chunk_0002.h5", (1, 1))
    with pytest.raises(StoreError, match=r"0000\.h5: No such file"):
        store[0]
    with pytest.raises(StoreError, match=r"0001\.h5 has changed"):
        store[2]
    assert store[4]["input_ids"][0] == 4


def test_a_shard_that_was_missing_from_the_start_is_noticed(tmp_path):
    folder_of(tmp_path, counting(4), **{"post-process": {"n_examples": 6}})
    with pytest.raises(StoreError, match=r"counts 6, so shards are missing.* there to 4"):
        h5store.open(tmp_path)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_rows_that_were_never_written_are_not_read_as_zeros(tmp_path, compression):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        data = file.create_dataset(
            "data", (4, 3, 8), "i4", chunks=(1, 3, 8), compression=compression
        )
        data[:2] = counting(2)
    store = h5store.open(tmp_path, features=CAUSAL)
    with pytest.raises(StoreError, match="never written"):
        store.verify()
    with pytest.raises(StoreError, match=r"a\.h5"):
        store[3]


@pytest.mark.parametrize("how", ["virtual", "link", "fractions", "absent", "cut"])
def test_files_that_do_not_hold_their_own_data_are_refused(tmp_path, how):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if how == "virtual":
            file.create_virtual_dataset("data", h5py.VirtualLayout((2, 3, 8), "i4"))
        elif how != "absent":
            others = {"link": h5py.ExternalLink("b.hdf5", "data"), "fractions": counting(2) / 2}
            file["data"] = others.get(how, counting(2))
    if how == "cut":
        os.truncate(tmp_path / "a.h5", 2000)
    with pytest.raises(StoreError, match=r"a\.h5"):
        h5store.open(tmp_path, features=CAUSAL)


def test_verify_names_each_damaged_shard(tmp_path):
    folder_of(tmp_path, counting(6), shard_rows=2)
    for name in ("output_chunk_0000.h5", "output_chunk_0002.h5"):
        with h5py.File(tmp_path / name) as file:
            offset = file["data"].id.get_chunk_info(1).byte_offset
        with open(tmp_path / name, "r+b") as file:
            file.seek(offset + 8)
            file.write(b"\xff\xff")
    with pytest.raises(StoreError, match=r"0000\.h5.*\n.*0002\.h5"):
        h5store.open(tmp_path).verify()
    with pytest.raises(StoreError, match=r"0002\.h5"):
        h5store.open(tmp_path)[5]


def test_shards_are_not_locked_and_may_be_open_in_the_users_h5py(tmp_path):
    path = folder_of(tmp_path, counting(2)) / "output_chunk_0000.h5"
    with h5py.File(path):
        store = h5store.open(tmp_path)
        assert firsts(store) == [0, 1]
    with h5py.File(path):  # also while h5store has it open
        pass
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert firsts(h5store.open(tmp_path)) == [0, 1]
        assert firsts(pickle.loads(pickle.dumps(store))) == [0, 1]


def test_many_shards_need_few_descriptors_and_a_fork_opens_its_own(tmp_path):
    script = """
import os, resource, sys, h5store
from h5store.interop.modelzoo import folders
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
store = h5store.open(sys.argv[1])
read = lambda: [store[i]["input_ids"][0] for i in range(60)] == list(range(60))
assert read()
if not (child := os.fork()):
    os._exit(int(any(file.descriptor for file in folders.ModelZooShard.pool) or not read()))
assert read() and os.waitpid(child, 0)[1] == 0
"""
    folder_of(tmp_path, counting(60), shard_rows=1)
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_unused_image_slots_are_no_images(tmp_path):
    paths = [["a.png"], [], ["b.png", "a.png"]]
    store = h5store.open(llava_folder(tmp_path, paths))
    assert [store.images(i) for i in range(3)] == paths
