import pytest
import torch
import transformers
from made import store_of
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader
from transformers.image_utils import load_image
from zoo import llava_folder, noise

import h5store
from h5store import DataError, StoreError, UsageError
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader, evaluation_loader
from h5store.modelzoo import export_store, import_store

WORDS = ["<unk>", "<eos>", "<image>", "User", "Assistant", ":", "what", "is", "it", "a", "cat"]
IMAGE = WORDS.index("<image>")
FILES = [["a.png"], [], ["b.png", "a.png"], [], [], ["b.png"]]
CLIP = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SMALL["num_hidden_layers"] = 1
VISION = SMALL | {"image_size": 8, "patch_size": 4}  # 4 slots an image
TEXT = SMALL | {"model_type": "llama", "vocab_size": 258, "initializer_range": 0.5}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(["<image>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")


def chats(folder, files=FILES, **settings):
    records = []
    for number, names in enumerate(files):
        said = {
            "user": "<image> " * len(names) + "what is it",
            "assistant": "a cat " * (number + 1),
        }
        turns = [{"role": role, "content": text} for role, text in said.items()]
        records.append({"messages": turns} | ({"images": names} if any(files) else {}))
    options = {
        "tokenizer": tokenizer(),
        "seq_len": 48,
        "chat_template": "plain",
        "overlong": "drop",
    }
    return store_of(
        folder, records, **options | ({"image_tokens": 4} if any(files) else {}) | settings
    )


def pictured(folder):
    noise(20, 14, 0).save(folder / "a.png")
    noise(9, 30, 1).save(folder / "b.png")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = pictured(tmp_path_factory.mktemp("images"))
    chats(folder / "embedded")
    chats(folder / "paths", image_mode="paths")
    chats(folder / "packed", packing="best-fit")
    chats(folder / "text", [[]] * 54)
    return folder


def llava(token=IMAGE):
    torch.manual_seed(0)
    vision = VISION | {"model_type": "clip_vision_model"}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=dict(TEXT), image_token_index=token
    )
    return transformers.LlavaForConditionalGeneration(config)


def first(dataset, **options):
    return next(iter(RestartableDataLoader(dataset, len(dataset), **options)))


def clip(folder, names):
    return CLIP(
        [load_image(str(folder / name)) for name in names], return_tensors="pt"
    ).pixel_values


@pytest.mark.parametrize("name", ["embedded", "paths", "packed"])
def test_pixels_are_joined_over_the_batch_in_order(folder, name):
    dataset = HDF5Dataset(folder / name, image_processor=CLIP, image_dir=folder)
    lines = [line for i in range(len(dataset)) for _, line in dataset.origin(i)]
    expected = clip(folder, [file for line in lines for file in FILES[line - 1]])
    batch = first(dataset)
    assert torch.equal(batch["pixel_values"], expected)
    assert (batch["labels"][batch["input_ids"] == IMAGE] == -100).sum() == 16
    [stock] = DataLoader(dataset, len(dataset), collate_fn=dataset.collate)
    torch.testing.assert_close(stock, batch)


def test_every_mode_and_orientation_loads_as_transformers_loads_it(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    noise(12, 7).save(tmp_path / "turned.jpg", exif=turned)
    noise(12, 7).save(tmp_path / "gif.jpg", "GIF")
    noise(12, 7).convert("CMYK").save(tmp_path / "cmyk.jpg")
    for mode in ("L", "RGBA", "P", "1"):
        noise(12, 7).convert(mode).save(tmp_path / f"{mode}.png")
    names = sorted(path.name for path in tmp_path.iterdir())
    dataset = HDF5Dataset(chats(tmp_path / "s", [[name] for name in names]), image_processor=CLIP)
    assert torch.equal(first(dataset)["pixel_values"], clip(tmp_path, names))


def test_a_processor_may_be_named_and_follow_transforms(folder, tmp_path):
    CLIP.save_pretrained(tmp_path)
    flip = [{"name": "random_horizontal_flip", "p": 1}]
    dataset = HDF5Dataset(folder / "embedded", image_processor=tmp_path, image_transforms=flip)
    mirrored = load_image(str(folder / "a.png")).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    assert torch.equal(dataset[0]["pixel_values"], CLIP(mirrored, return_tensors="pt").pixel_values)


def test_a_real_llava_model_learns(folder):
    model = llava()
    loader = RestartableDataLoader(HDF5Dataset(folder / "packed", image_processor=CLIP), 8)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.03), []
    for _ in range(15):
        [batch] = loader
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert model.model.multi_modal_projector.linear_1.weight.grad.any()


def test_packing_varlen_and_a_trip_through_model_zoo_keep_the_loss(folder, tmp_path):
    model = llava()
    expected = model(**first(HDF5Dataset(folder / "embedded", image_processor=CLIP))).loss
    back = import_store(export_store(folder / "embedded", tmp_path / "zoo"), tmp_path / "back")
    for store in (folder / "embedded", folder / "packed", back):
        for varlen in (False, True):
            images = {"image_processor": CLIP, "image_dir": tmp_path / "zoo" / "images"}
            batch = first(HDF5Dataset(store, varlen=varlen, **images), trim_padding=True)
            torch.testing.assert_close(model(**batch).loss, expected)
    with pytest.raises(h5store.UsageError, match="they would see each other"):
        export_store(folder / "packed", tmp_path / "packed")


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("options", [{}, {"isolate_documents": True}, {"varlen": True}])
def test_a_blank_image_reaches_the_projector_and_leaves_the_loss(folder, options, trim):
    def text_only(blank):
        dataset = HDF5Dataset(
            folder / "embedded", image_processor=CLIP, blank_image=blank, **options
        )
        return first(dataset.select([3, 4]), trim_padding=trim)

    model, plain, blank = llava(), text_only(False), text_only(True)
    assert "pixel_values" not in plain and blank["pixel_values"].shape == (1, 3, 8, 8)
    (loss := model(**blank).loss).backward()
    torch.testing.assert_close(loss, model(**plain).loss)
    assert all(one.grad is not None for one in model.model.multi_modal_projector.parameters())


def test_every_rank_of_a_mostly_text_mixture_has_an_image_in_every_step(folder):
    images = HDF5Dataset(folder / "embedded", image_processor=CLIP, blank_image=True)
    mix = Mixture({"text": folder / "text", "images": images}, {"text": 0.9, "images": 0.1})
    for rank in range(4):
        for batch in RestartableDataLoader(mix, 3, shuffle=True, rank=rank, world_size=4):
            assert (batch["input_ids"] == IMAGE).sum() == 4 * len(batch["pixel_values"]) > 0


def test_evaluation_filler_keeps_its_image_and_has_no_targets(folder):
    dataset = HDF5Dataset(folder / "embedded", image_processor=CLIP)[:3]
    [batch] = evaluation_loader(dataset, 2, rank=1, world_size=2)
    assert (batch["labels"] != -100).any(dim=1).tolist() == [True, False]
    assert llava()(**batch).loss.isfinite()


def test_a_resumed_run_has_the_same_random_pixels_with_other_workers(folder):
    steps = [{"name": "random_resized_crop", "size": 8}, {"name": "random_horizontal_flip"}]
    dataset = HDF5Dataset(folder / "embedded", image_transforms=steps).select([0, 2, 5, 0])
    whole, stopped, resumed = (
        RestartableDataLoader(dataset, 2, shuffle=True, seed=3, num_workers=n) for n in (0, 1, 2)
    )
    expected = [*whole, *whole]
    head = next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    torch.testing.assert_close([head, *resumed, *resumed], expected, atol=0, rtol=0)
    assert len(torch.cat([batch["pixel_values"] for batch in expected]).unique(dim=0)) == 10


def test_tiles_are_batched_as_smolvlms_processor_batches_them(tmp_path):
    sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
    tiles = transformers.Idefics3ImageProcessorPil(**sizes)
    words = tokenizer()
    words.add_tokens(["<global-img>", *(f"<row_{r}_col_{c}>" for r in "12" for c in "12")], True)
    processor = transformers.Idefics3Processor(tiles, words, image_seq_len=4)
    processor.save_pretrained(pictured(tmp_path) / "model")
    settings = {"tokenizer": tmp_path / "model", "image_tokens": None}
    store = chats(tmp_path / "s", FILES[:4], seq_len=128, **settings)
    dataset = HDF5Dataset(store, image_processor=processor, blank_image=True)
    images = [[load_image(str(tmp_path / name)) for name in names] for names in FILES[:4]]
    expected, batch = processor.image_processor(images, return_tensors="pt"), first(dataset)
    for name in ("pixel_values", "pixel_attention_mask"):
        assert torch.equal(batch[name], expected[name])
    config = transformers.Idefics3Config(
        vision_config=dict(VISION),
        text_config=dict(TEXT),
        image_token_id=processor.image_token_id,
        pad_token_id=1,
        scale_factor=1,
    )
    model = transformers.Idefics3ForConditionalGeneration(config).eval()
    flat = first(HDF5Dataset(store, image_processor=processor, varlen=True))
    assert flat["pixel_values"].shape[:2] == (1, batch["pixel_attention_mask"].any((2, 3)).sum())
    assert model(**batch).loss.isfinite()
    plain = first(HDF5Dataset(store, image_processor=processor)[1:2])
    torch.testing.assert_close(model(**first(dataset[1:2])).loss, model(**plain).loss)


def test_model_zoos_slots_are_filled_with_the_image_token(tmp_path):
    images = {"image_processor": CLIP, "image_dir": llava_folder(tmp_path, FILES) / "images"}
    batch = first(HDF5Dataset(tmp_path, **images))
    assert batch["input_ids"][0, :6].tolist() == [1, 257, 257, 257, 257, 7]
    assert llava(257)(**batch).loss.isfinite()
    blank = first(HDF5Dataset(tmp_path, image_token_id=99, blank_image=True, **images)[1:2])
    assert llava(99)(**blank).loss.isfinite()


@pytest.mark.parametrize("name", ["../secret.png", "ABSOLUTE", "link.png", "up/secret.png"])
def test_a_stored_path_cannot_lead_out_of_the_image_folder(tmp_path, name):
    noise(4, 4).save(secret := tmp_path / "secret.png")
    llava_folder(tmp_path, [[name.replace("ABSOLUTE", str(secret))]])
    (tmp_path / "images/link.png").symlink_to(secret)
    (tmp_path / "images/up").symlink_to(tmp_path)
    with pytest.raises(DataError, match=r"row 0: .*leads out of"):
        HDF5Dataset(tmp_path, image_transforms=[], image_dir=tmp_path / "images")[0]


def test_an_image_that_went_or_broke_is_named_with_its_row(tmp_path):
    llava_folder(tmp_path, [["gone.png"], ["a.png"]])
    (tmp_path / "images/a.png").write_bytes((tmp_path / "images/a.png").read_bytes()[:200])
    dataset = HDF5Dataset(tmp_path, image_transforms=[], image_dir=tmp_path / "images")
    for row, message in enumerate(["'gone.png'.*no such file", "'a.png'.*truncated"]):
        with pytest.raises(DataError, match=f"row {row}: .*{message}"):
            dataset[row]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("embedded", {}, "would train without them"),
        ("paths", {"image_processor": CLIP}, "image_dir"),
        ("paths", {"image_processor": CLIP, "image_dir": "/no/such"}, "not a local folder"),
        ("embedded", {"image_processor": 3}, "or its name"),
        ("embedded", {"image_processor": CLIP, "image_token_id": 9}, "is 2, not 9"),
        (
            "embedded",
            {"image_processor": CLIP, "image_transforms": [{"name": "to_tensor"}]},
            "leave",
        ),
        ("embedded", {"image_transforms": []}, "cannot be transformed"),
        ("text", {"image_processor": CLIP, "blank_image": True}, "none is loaded"),
    ],
)
def test_settings_that_would_lose_images_are_refused(folder, name, options, message):
    with pytest.raises((UsageError, DataError), match=message):
        first(HDF5Dataset(folder / name, **options))


def test_the_default_collate_function_never_drops_images(folder):
    dataset = HDF5Dataset(folder / "embedded", image_processor=CLIP).select([1, 0])
    batch = next(iter(DataLoader(dataset, 2)))
    torch.testing.assert_close(batch, RestartableDataLoader(dataset, 2).peek())
    assert len(batch["pixel_values"])
    with pytest.raises(RuntimeError, match="equal size"):
        torch.utils.data.default_collate([dict(dataset[0]), dict(dataset[1])])
    assert "pixel_values" not in HDF5Dataset(folder / "embedded", image_processor=False)[0]


def test_the_trainer_resumes_a_llava_model_on_the_same_weights(folder, tmp_path):
    from transformers import TrainingArguments

    from h5store.loaders.huggingface import RestartableTrainer

    def trained(checkpoint):
        dataset = HDF5Dataset(folder / "embedded", image_processor=CLIP)
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
        args = TrainingArguments(tmp_path, max_steps=2, save_steps=1, **quiet)
        loader, model = RestartableDataLoader(dataset, batch_size=2), llava()
        RestartableTrainer(model, args, train_loader=loader).train(checkpoint)
        return torch.cat([weights.flatten() for weights in model.parameters()])

    assert torch.equal(trained(None), trained(tmp_path / "checkpoint-1"))


def test_an_export_never_deletes_the_images_that_it_points_to(folder, tmp_path):
    exported = export_store(folder / "embedded", tmp_path / "zoo")
    with pytest.raises(StoreError, match="would delete its images folder"):
        export_store(exported, tmp_path / "zoo", overwrite=True)
    assert (tmp_path / "zoo" / "images" / exported.images(0)[0]).is_file()
