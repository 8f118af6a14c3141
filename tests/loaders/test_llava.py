import random
import tempfile

import numpy as np
import pytest
import torch
import yaml
from made import GPT2, pretrained, store_of
from PIL import Image
from zoo import LLAVA, counting, folder_of, llava_folder, noise, shard

import h5store
from h5store import DataError, UsageError
from h5store.loaders import LlavaHDF5MapDataProcessor, LlavaHDF5MapDataProcessorConfig
from h5store.modelzoo import import_store

E = 256
IMAGES = {
    "image_data_size": [3, 4, 6],
    "transforms": [{"name": "resize", "size": [4, 6]}, {"name": "to_tensor"}],
}


def loader_of(folder, **config):
    config = {"data_dir": folder, "batch_size": 4} | IMAGES | config
    return LlavaHDF5MapDataProcessor(config).create_dataloader()


def rows(loader):
    return [batch["text_input_ids"][:, 0].tolist() for batch in loader]


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    return folder_of(tmp_path_factory.mktemp("ten"), counting(10))


@pytest.mark.parametrize("imported", [False, True])
def test_sample_shards_give_model_zoos_values(zoo_samples, tmp_path, imported):
    folder = zoo_samples / "llava"
    expected = np.load(folder / "expected.npz")
    source = import_store(folder, tmp_path).path if imported else folder
    [batch] = loader_of(source, img_data_dir=folder / "images", batch_size=len(expected["data"]))
    assert list(batch) == [*LLAVA[:4], "image_data"]
    stacked = torch.stack([batch[name] for name in LLAVA[:4]], 1)
    torch.testing.assert_close(stacked, torch.from_numpy(expected["data"][:, :4]))
    for found, [path] in zip(batch["image_data"], expected["img_path"], strict=True):
        pixels = np.zeros((4, 6, 3))
        if path != b"None":
            with Image.open(folder / "images" / path.decode()) as image:
                pixels = np.array(image.convert("RGB").resize((6, 4), Image.Resampling.BILINEAR))
        np.testing.assert_allclose(found.permute(1, 2, 0) * 255, pixels, atol=1e-3)


def test_a_config_is_an_object_a_dict_or_a_file(ten, tmp_path):
    config = {"data_processor": "LlavaHDF5MapDataProcessor", "data_dir": str(ten), "batch_size": 5}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config))
    for given in (config, LlavaHDF5MapDataProcessorConfig(**config), tmp_path / "a.yaml"):
        processor = LlavaHDF5MapDataProcessor(given)
        loader = processor.create_dataloader()
        assert (loader.dataset, loader.batch_sampler) == (processor.dataset, processor.sampler)
        assert (loader.prefetch_factor, loader.persistent_workers) == (None, False)
        assert processor.config.drop_last and rows(loader) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset_map_fn: os.getcwd", "callable"),
        ("dataset_map_fn: !!python/name:os.getcwd", "not plain YAML"),
        ("shufle: true", "did you mean shuffle"),
        ("data_processor: Other", "LlavaHDF5MapDataProcessor"),
        ("mixture: [{data_dir: a, weight: 1}]", "either data_dir or mixture"),
        ("data_subset: 0.5-0.2", "must rise"),
        ("transforms: [{name: blur}]", "known ones are"),
        ("max_sequence_length: 5", "have 8 tokens"),
    ],
)
def test_a_bad_file_is_refused_and_runs_nothing(ten, tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(f"data_dir: {ten}\nbatch_size: 2\n{text}")
    with pytest.raises(UsageError, match=message):
        LlavaHDF5MapDataProcessor(tmp_path / "a.yaml")


@pytest.mark.parametrize("key", ["vocab_size", "bos_token_id", "pos_token_id", "mixed_precision"])
def test_old_keys_warn(ten, key):
    with pytest.warns(DeprecationWarning, match=key):
        loader_of(ten, **{key: 0})


def test_drop_last_carries_the_leftovers_into_the_next_epoch(ten):
    loader = loader_of(ten)
    assert rows(loader) + rows(loader) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1], [2, 3, 4, 5]]
    assert rows(loader_of(ten, drop_last=False))[-1] == [8, 9]
    assert rows(loader_of(ten, num_samples=13))[2:] == [[8, 9, 0, 1]]
    assert rows(loader_of(ten, data_subset="0.1-0.2,0.8-1.0")) == [[1, 8, 9, 1]]


@pytest.mark.parametrize("world_size", [1, 2, 4])
@pytest.mark.parametrize("mapped", [False, True])
def test_pad_last_fills_each_ranks_batch_and_trains_once(ten, monkeypatch, world_size, mapped):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    map_fn = (lambda data: {"text_input_ids": data[0], "loss_mask": data[1]}) if mapped else None
    trained = []
    for rank in range(world_size):
        monkeypatch.setenv("RANK", str(rank))
        loader = loader_of(ten, drop_last=False, pad_last=True, dataset_map_fn=map_fn)
        for batch in [*loader, *loader]:
            assert len(batch["image_data"]) == 4 // world_size
            trained += batch["text_input_ids"][batch["loss_mask"].any(dim=1), 0].tolist()
    assert sorted(trained) == sorted([*range(10)] * 2)


def test_the_loader_resumes_with_the_same_random_images(tmp_path):
    llava_folder(tmp_path, [["a.png"], [], ["b.png"]] * 3)
    config = {"img_data_dir": tmp_path / "images", "shuffle": True, "shuffle_seed": 2}
    config["transforms"] = [{"name": "random_resized_crop", "size": [4, 6]}]
    whole, stopped, resumed = (loader_of(tmp_path, num_workers=n, **config) for n in (0, 0, 2))
    head = next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    torch.testing.assert_close([head, *resumed, *resumed], [*whole, *whole], atol=0, rtol=0)
    assert (resumed.prefetch_factor, resumed.persistent_workers) == (10, True)


def test_a_map_function_gets_the_stored_stack_even_without_the_json(tmp_path):
    (llava_folder(tmp_path, [["a.png"]], width=8) / "data_params.json").unlink()
    config = {"img_data_dir": tmp_path / "images", "dataset_map_fn": lambda data: {"all": data}}
    [batch] = loader_of(tmp_path, batch_size=1, **config)
    assert (list(batch), batch["all"].shape) == (["all", "image_data"], (1, 5, 8))
    assert batch["all"][0, 4].tolist() == [0, 1, 1, 1, 1, 0, 0, 0]


def test_native_packed_rows_come_with_their_spans(tmp_path):
    store = store_of(tmp_path / "s", ["ab", "c"], packing="best-fit", seq_len=6)
    [batch] = loader_of(store.path, batch_size=1)
    assert not batch.pop("image_data").any()
    assert {name: values[0].tolist() for name, values in batch.items()} == {
        "text_input_ids": [97, 98, E, 99, E, E],
        "loss_mask": [1, 1, 0, 1, 0, 0],
        "labels": [98, E, 99, E, E, E],
        "key_padding_mask": [0, 0, 0, 0, 0, 1],
        "attention_span": [2, 1, 0, 1, 0, 0],
        "position_ids": [0, 1, 2, 0, 1, 0],
    }
    assert "attention_span" not in loader_of(store.path, use_vsl=False).peek()


@pytest.mark.parametrize("kind", ["vsl_pretrain", "vsl_finetune"])
def test_sample_variable_length_shards_keep_their_values(zoo_samples, kind):
    data = np.load(zoo_samples / kind / "expected.npz")["data"]
    [batch] = loader_of(zoo_samples / kind, batch_size=len(data), use_vsl=True)
    names = [*LLAVA[:3], "attention_span", "position_ids"]
    assert np.array_equal(np.stack([batch[name] for name in names], 1), data)


def test_a_corpus_mixes_with_samples_by_weight(ten, tmp_path):
    shard(tmp_path / "a.h5", data=np.arange(100, 200))
    parts = [{"data_dir": ten, "weight": 1, "data_subset": "0.5-1"}]
    parts.append({"data_dir": [tmp_path], "weight": 3})
    batch = loader_of(None, mixture=parts, max_sequence_length=8, batch_size=8).peek()
    assert sorted(batch["text_input_ids"][:, 0].tolist()) == [5, 6, *range(100, 148, 8)]
    assert torch.equal(batch["labels"], batch["text_input_ids"] + 1) and batch["loss_mask"].all()


def test_unsorted_files_follow_the_order_of_the_folders(tmp_path):
    folders = [folder_of(tmp_path / name, counting(2, start=ord(name))) for name in "ba"]
    assert rows(loader_of(folders)) == [[97, 98, 98, 99]]
    assert rows(loader_of(folders, sort_files=False)) == [[98, 99, 97, 98]]


def test_the_worker_cache_holds_native_shards(ten, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store = import_store(ten, tmp_path / "store")
    for cache, where in [(True, "h5store-shards-*"), (tmp_path / "mine", "mine")]:
        assert rows(loader_of(store.path, use_worker_cache=cache)) == rows(loader_of(ten))
        assert list(tmp_path.glob(f"{where}/shard-*.h5"))
    with pytest.warns(UserWarning, match="read in place"):
        assert rows(loader_of(ten, use_worker_cache=True)) == rows(loader_of(ten))


def test_images_that_do_not_fit_image_data_are_errors(tmp_path):
    llava_folder(tmp_path, [["a.png"], ["a.png", "b.png"]])
    with pytest.raises(UsageError, match="img_data_dir"):
        loader_of(tmp_path)
    with pytest.raises(UsageError, match=r"give \[3, 14, 20\]"):
        loader_of(tmp_path, img_data_dir=tmp_path / "images", transforms=[]).peek()


def test_a_row_with_two_images_is_refused(tmp_path):
    llava_folder(tmp_path, [["a.png"], ["a.png", "b.png"], ["b.png"]])
    with pytest.raises(h5store.DataError, match="row 1 has 2 images"):
        loader_of(tmp_path, img_data_dir=tmp_path / "images", batch_size=3).peek()


def test_links_in_the_image_folder_are_followed_but_no_stored_path_leaves_it(tmp_path):
    names = ["a.png", "link.png", "coco/a.png", "coco/../outside.png", "../outside.png"]
    zoo, elsewhere = tmp_path / "zoo", tmp_path / "coco"
    zoo.mkdir(), elsewhere.mkdir()
    llava_folder(zoo, [[name] for name in [*names, str(tmp_path / "outside.png")]])
    for copy in (elsewhere / "a.png", tmp_path / "outside.png", zoo / "outside.png"):
        copy.write_bytes((zoo / "images/a.png").read_bytes())
    (zoo / "images/link.png").symlink_to(elsewhere / "a.png")
    (zoo / "images/coco").symlink_to(elsewhere)
    dataset = loader_of(zoo, img_data_dir=zoo / "images").dataset
    for row in (1, 2):
        assert torch.equal(dataset[row]["image_data"], dataset[0]["image_data"])
    for row, message in [(3, "no such file"), (4, "leads out"), (5, "leads out")]:
        with pytest.raises(DataError, match=message):
            dataset[row]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_dropped_as_model_zoo_drops_it(tmp_path, mode):
    llava_folder(tmp_path, [["clear.png"]])
    image = noise(6, 4).convert(mode)
    if mode == "P":
        image.info["transparency"] = image.getpixel((0, 0))
    else:
        image.putalpha(noise(6, 4, 1).convert("L"))
    image.save(tmp_path / "images/clear.png")
    pixels = loader_of(tmp_path, img_data_dir=tmp_path / "images").dataset[0]["image_data"]
    with Image.open(tmp_path / "images/clear.png") as opened:
        expected = np.array(opened.convert("RGB"))
    np.testing.assert_allclose(pixels.permute(1, 2, 0) * 255, expected, atol=1e-3)


def random_crop(image):
    """Draws from all three global generators. torchvision's transforms use torch's."""
    left, top = int(torch.randint(5, ())), random.randrange(4) + np.random.randint(4)
    return image.crop((left, top, left + 6, top + 4))


def test_functions_among_the_transforms_repeat_on_a_resume(tmp_path):
    llava_folder(tmp_path, [["a.png"]] * 8)
    steps = [random_crop, {"name": "To_Tensor"}, torch.neg]
    config = {"img_data_dir": tmp_path / "images", "transforms": steps}
    whole, stopped, resumed = (loader_of(tmp_path, num_workers=n, **config) for n in (0, 0, 1))
    expected = list(whole)
    head = next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    torch.testing.assert_close([head, *resumed], expected, atol=0, rtol=0)
    assert len(head["image_data"].unique(dim=0)) > 1 and head["image_data"].max() <= 0
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    whole.dataset[0]
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (random.getstate(), np.random.get_state()[1].tolist())


def test_a_document_store_gives_the_batches_of_its_row_store(tmp_path):
    noise(6, 4).save(tmp_path / "a.png")
    records = [{"image": "a.png", "caption": "A cat" + "!" * n} for n in range(4)]
    settings = {"tokenizer": pretrained(GPT2), "image_tokens": 3}
    documents = store_of(tmp_path / "documents", records, seq_len=None, **settings)
    expected = loader_of(store_of(tmp_path / "rows", records, **settings).path).peek()
    torch.testing.assert_close(loader_of(documents.path, max_sequence_length=16).peek(), expected)
    with pytest.raises(UsageError, match="Give max_sequence_length"):
        loader_of(documents.path)
