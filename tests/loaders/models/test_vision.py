"""A vision model computes from h5store's batches what it computes from its own processor's."""

import copy
import functools
import pickle
import warnings
from itertools import product

import flash_stand_in
import numpy as np
import pytest
import torch
import transformers
from made import store_of
from PIL import Image
from vision_models import FAMILIES, processor_and_model
from zoo import noise

import h5store.numpy
from h5store import DataError, UsageError
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader

pytest.importorskip("transformers", "5.27")  # for its newest models
pytestmark = pytest.mark.filterwarnings("ignore:.*of the rows is padding")

SIZES = {"wide.png": (20, 14), "tall.png": (9, 30), "small.png": (8, 8)}
FILES = [["wide.png"], [], ["tall.png", "wide.png"], [], ["small.png"], ["small.png", "tall.png"]]
SEQ_LEN = 96
PACKABLE = ["qwen2_vl", "llava_next", "idefics3"]  # one for each way of batching pixels
MAIN = [*PACKABLE, "gemma3"]
# Their linear attention runs on from one document to the next, without its GPU kernels.
RECURRENT = ["qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe"]


def chat(number, reply="a cat "):
    parts = [{"type": "image"} for _ in FILES[number]] + [{"type": "text", "text": "what is it"}]
    return [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": [{"type": "text", "text": reply * (number + 1)}]},
    ]


class Stores:
    """The stores of each family, and its logits for each chat by way of its own processor."""

    def __init__(self, folder):
        self.folder = folder
        for seed, (name, size) in enumerate(SIZES.items()):
            noise(*size, seed).save(folder / name)
        self.path, self.logits = functools.cache(self._path), functools.cache(self._logits)

    def dataset(self, family, kind="documents", **options):
        options.setdefault("image_processor", processor_and_model(family)[0])
        return HDF5Dataset(self.path(family, kind), **options)

    def _path(self, family, kind):
        records = [{"messages": chat(n), "images": files} for n, files in enumerate(FILES)]
        if "pairs" in kind:
            records = [
                {"chosen": chat(n), "rejected": chat(n, "dog "), "images": files}
                for n, files in enumerate(FILES)
            ]
        settings = {"seq_len": SEQ_LEN if "rows" in kind else None}
        if kind == "packed rows":
            settings["packing"] = "best-fit"
        if kind == "documents":
            records = [record | {"number": n} for n, record in enumerate(records)]
            settings["keep_columns"] = ["number"]
        processor = processor_and_model(family)[0]
        return store_of(self.folder / f"{family} {kind}", records, tokenizer=processor, **settings)

    def _logits(self, family, number, reply="a cat "):
        processor, model = processor_and_model(family)
        text = processor.apply_chat_template(chat(number, reply), tokenize=False)
        images = [Image.open(self.folder / name).convert("RGB") for name in FILES[number]]
        inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
        with torch.no_grad():
            return model(**inputs).logits[0]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    return Stores(tmp_path_factory.mktemp("vision"))


def whole(dataset, **options):
    return RestartableDataLoader(dataset, len(dataset), **options).peek()


def numbers_in(dataset):
    return [line - 1 for row in range(len(dataset)) for _, line in dataset.origin(row)]


def real_logits(model, batch):
    """Return the logits of all tokens but the padding and a blank image's slots, end to end."""
    inputs = {k: v for k, v in batch.items() if k not in ("number", "shift_labels", "loss_mask")}
    with torch.no_grad():
        logits = model(**inputs).logits
    real = batch["input_ids"] != 2
    if "attention_mask" in batch:
        real = batch["attention_mask"].bool()
    return logits[real]


def assert_same_logits(stores, family, dataset, numbers=None, **options):
    model = processor_and_model(family)[1]
    with warnings.catch_warnings(action="error", category=UserWarning):
        batch = whole(dataset.for_model(model), **options)
    expected = torch.cat([stores.logits(family, n) for n in numbers or numbers_in(dataset)])
    torch.testing.assert_close(real_logits(model, batch), expected, atol=2e-4, rtol=0)
    return batch


@pytest.mark.parametrize("family", FAMILIES)
def test_unpacked_batches_give_the_processors_logits(stores, family):
    assert_same_logits(stores, family, stores.dataset(family))
    assert_same_logits(stores, family, stores.dataset(family, "rows"), trim_padding=True)


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {*RECURRENT, "gemma3"}))
def test_packed_batches_give_the_processors_logits(stores, family, varlen):
    packed = stores.dataset(family, varlen=varlen).pack(SEQ_LEN, "best-fit")
    assert len(packed) < len(FILES)
    assert_same_logits(stores, family, packed)
    assert_same_logits(stores, family, stores.dataset(family, "packed rows", varlen=varlen))
    if varlen:
        assert_same_logits(stores, family, stores.dataset(family, varlen=True))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "llava", "llava_next", "idefics3"])
def test_packed_rows_give_the_same_logits_under_flash_attention(stores, monkeypatch, family):
    flash_stand_in.install(monkeypatch)
    model = copy.deepcopy(processor_and_model(family)[1])
    model.config._attn_implementation = "flash_attention_2"
    rows = stores.dataset(family, "packed rows").select([0, -1])
    if family == "llava":
        with pytest.raises(UsageError, match="boundaries of packed text to its vision tower"):
            rows.for_model(model)
        advised = {"text_config": "flash_attention_2", "vision_config": "sdpa"}
        weights = model.state_dict()
        model = transformers.AutoModelForImageTextToText.from_config(
            copy.deepcopy(processor_and_model(family)[1].config), attn_implementation=advised
        )
        model.load_state_dict(weights)
    batch = whole(rows.for_model(model))
    assert "cu_seq_lens_q" in batch
    expected = torch.cat([stores.logits(family, number) for number in numbers_in(rows)])
    torch.testing.assert_close(real_logits(model, batch), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", RECURRENT)
def test_packing_is_refused_where_documents_would_see_each_other(stores, family):
    documents, model = stores.dataset(family), processor_and_model(family)[1]
    with pytest.raises(UsageError, match=r'cannot take a packed batch.*pack\(seq_len, "none"\)'):
        documents.pack(SEQ_LEN, "best-fit").for_model(model)
    with pytest.raises(UsageError, match=r"see each other|cannot take a packed batch"):
        stores.dataset(family, "rows", isolate_documents=True).for_model(model)
    assert_same_logits(stores, family, documents.pack(SEQ_LEN, "none"), trim_padding=True)
    # Shifted batches have position_ids, so these are h5store's M-RoPE and not the model's own.
    assert_same_logits(stores, family, stores.dataset(family, style="shifted"))


@pytest.mark.parametrize("family", MAIN)
def test_padding_columns_and_styles_leave_the_logits(stores, family):
    documents = stores.dataset(family, columns=["number"])
    batch = assert_same_logits(stores, family, documents, padding_side="left", pad_to_multiple_of=7)
    assert batch["number"].tolist() == [*range(6)] and batch["input_ids"].shape[1] % 7 == 0
    assert_same_logits(stores, family, stores.dataset(family, style="shifted"))
    if family in PACKABLE:
        assert_same_logits(stores, family, documents.pack(SEQ_LEN, "best-fit"))
        isolated = stores.dataset(family, isolate_documents=True)
        assert_same_logits(stores, family, isolated, padding_side="left")


@pytest.mark.parametrize("family", PACKABLE)
def test_a_removed_document_takes_its_images_with_it(stores, family):
    documents = stores.dataset(family)
    for dataset in (documents.pack(SEQ_LEN, "best-fit"), stores.dataset(family, varlen=True)):
        kept = [number for number in numbers_in(dataset) if number != 2]
        assert_same_logits(stores, family, dataset.without("number == 2"), kept)


@pytest.mark.parametrize("family", PACKABLE)
@pytest.mark.parametrize("packed", [False, True])
def test_a_mixture_with_text_gives_the_processors_logits(stores, tmp_path, family, packed):
    processor, model = processor_and_model(family)
    records = [{"messages": chat(1)}, {"messages": chat(3)}]
    settings = {"tokenizer": processor.tokenizer, "chat_template": processor.chat_template}
    text = HDF5Dataset(store_of(tmp_path / "text", records, seq_len=None, **settings))
    sources = {"text": text, "images": stores.dataset(family)[2:3]}
    if packed:
        sources = {name: source.pack(SEQ_LEN, "best-fit") for name, source in sources.items()}
        assert_same_logits(stores, family, sources["text"], [1, 3])
    mixture = Mixture(sources)
    logits = real_logits(model, whole(mixture.for_model(model)))
    expected = torch.cat([stores.logits(family, number) for number in (1, 2, 3)])
    torch.testing.assert_close(logits.sort(0).values, expected.sort(0).values, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "how"),
    [*product(MAIN, ["right", "padded rows"]), *product(PACKABLE, ["left", "varlen", "packed"])],
)
def test_a_blank_image_leaves_the_loss_and_reaches_the_tower(stores, family, how):
    model = processor_and_model(family)[1]

    def text_only(blank):
        options = {"blank_image": blank, "varlen": how == "varlen", "columns": ["number"]}
        dataset = stores.dataset(family, **options).select([1, 3])
        if how in ("packed", "padded rows"):
            dataset = dataset.pack(SEQ_LEN, "best-fit" if how == "packed" else "none")
        batch = whole(dataset.for_model(model), padding_side=how if how == "left" else "right")
        number = batch.pop("number")
        assert number.shape == (batch["input_ids"].shape if number.ndim > 1 else (2,))
        return batch

    loss = model(**text_only(True)).loss
    torch.testing.assert_close(loss, model(**text_only(False)).loss)
    tower = [w for name, w in model.named_parameters() if "patch_embed" in name]
    assert not torch.autograd.grad(loss, tower[0])[0].any()


def side_of(batch, side):
    other = {"chosen_": "rejected_", "rejected_": "chosen_"}[side]
    return {k.removeprefix(side): v for k, v in batch.items() if not k.startswith(other)}


@pytest.mark.parametrize(
    ("family", "how"),
    [*product(MAIN, ["documents"]), *product(["qwen2_vl", "idefics3"], ["left", "packed", "rows"])],
)
def test_one_set_of_pixels_serves_both_sides_of_pairs(stores, family, how):
    model = processor_and_model(family)[1]
    pairs = stores.dataset(family, "rows of pairs" if how == "rows" else "pairs", blank_image=True)
    pairs = (pairs.pack(SEQ_LEN) if how == "packed" else pairs).for_model(model)
    for numbers in ([0, 1, 2, 5], [1, 3]):
        batch = whole(pairs.select(numbers), padding_side="left" if how == "left" else "right")
        assert "pixel_values" in batch
        for side, reply in [("chosen_", "a cat "), ("rejected_", "dog ")]:
            expected = torch.cat([stores.logits(family, n, reply) for n in numbers])
            logits = real_logits(model, side_of(batch, side))
            torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", MAIN)
def test_the_numpy_loader_gives_the_same_batches(stores, family):
    processor = processor_and_model(family)[0]
    ours = h5store.numpy.Dataset(
        stores.path(family, "documents"), image_processor=processor, blank_image=True
    )
    theirs = stores.dataset(family, blank_image=True)
    packing = "none" if family in ("qwen2_vl", "gemma3") else "best-fit"
    for view in (lambda d: d, lambda d: d[1:2], lambda d: d.pack(SEQ_LEN, packing)):
        with warnings.catch_warnings(action="ignore"):
            batch = next(iter(h5store.numpy.Loader(view(ours), len(view(ours)))))
            expected = whole(view(theirs))
        assert list(batch) == list(expected)
        for name, values in batch.items():
            assert isinstance(values, np.ndarray | int)
            np.testing.assert_array_equal(values, expected[name])


@pytest.mark.parametrize(
    ("family", "key"), [("qwen2_vl", "mm_token_type_ids"), ("gemma3", "token_type_ids")]
)
def test_without_for_model_documents_and_rows_get_token_types(stores, family, key):
    processor, model = processor_and_model(family)
    with warnings.catch_warnings(action="error", category=UserWarning):
        batch = whole(stores.dataset(family, image_processor=processor.image_processor))
    expected = torch.cat([stores.logits(family, number) for number in range(6)])
    torch.testing.assert_close(real_logits(model, batch), expected, atol=2e-4, rtol=0)
    assert key in whole(stores.dataset(family, "rows"))


def test_packed_qwen_batches_are_refused_without_for_model(stores):
    with pytest.raises(UsageError, match=r"M-RoPE.*for_model"):
        whole(stores.dataset("qwen2_vl").pack(SEQ_LEN, "best-fit"))


def test_gemma_gets_its_token_types_with_transforms_alone(stores):
    steps = [{"name": "resize", "size": [8, 8]}, {"name": "to_tensor"}]
    steps.append({"name": "normalize", "mean": 0.5, "std": 0.5})
    dataset = stores.dataset("gemma3", "rows", image_processor=None, image_transforms=steps)
    assert_same_logits(stores, "gemma3", dataset)


def test_no_row_is_cut_inside_gemmas_slots(stores):
    with pytest.raises(UsageError, match=r"4 dropped \(an image would be cut"):
        stores.dataset("gemma3").pack(4, "none", "truncate")


def test_gemma_refuses_what_would_spoil_its_attention_to_images(stores):
    model = processor_and_model("gemma3")[1]
    documents = stores.dataset("gemma3")
    packed = documents.pack(SEQ_LEN, "best-fit")
    with pytest.raises(UsageError, match="attends wrongly in packed rows"):
        whole(packed)
    for dataset in (packed, stores.dataset("gemma3", varlen=True)):
        with pytest.raises(UsageError, match=r'sliding layers.*pack\(seq_len, "none"\)'):
            dataset.for_model(model)
    with pytest.raises(UsageError, match="sliding layers"):
        whole(documents.for_model(model).pack(SEQ_LEN, "best-fit"))
    assert_same_logits(stores, "gemma3", documents.pack(SEQ_LEN, "none"))
    text = stores.dataset("gemma3", image_processor=False).select([1, 3]).pack(SEQ_LEN, "best-fit")
    assert "token_type_ids" not in assert_same_logits(stores, "gemma3", text)
    flash = copy.deepcopy(model)
    flash.config.text_config._attn_implementation = "flash_attention_2"
    with pytest.raises(UsageError, match='attn_implementation="sdpa"'):
        documents.for_model(flash)


def test_gemmas_crops_each_get_their_slots(stores, tmp_path):
    processor, model = copy.deepcopy(processor_and_model("gemma3"))
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 4}
    processor.images_kwargs = processor.images_kwargs | crops | {"pan_and_scan_max_num_crops": 3}
    image, record = stores.folder / "tall.png", {"messages": chat(0)}
    store = store_of(
        tmp_path / "s", [record | {"image": str(image)}], tokenizer=processor, seq_len=None
    )
    batch = whole(HDF5Dataset(store, image_processor=processor).for_model(model))
    text = processor.apply_chat_template(chat(0), tokenize=False)
    expected = processor(text=[text], images=[[Image.open(image)]], return_tensors="pt")
    assert len(batch["pixel_values"]) == 4
    torch.testing.assert_close({name: batch[name] for name in expected}, dict(expected))


def test_pixels_that_do_not_fit_the_slots_are_refused(stores):
    model = processor_and_model("idefics3")[1]
    finer = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 8}
    )
    dataset = stores.dataset("idefics3", image_processor=finer)
    with pytest.raises(DataError, match="row 0: its text has 20 image slots, which 13 tiles"):
        dataset[0]
    with pytest.raises(UsageError, match=r"does not suit Idefics3.* but its pixels fill"):
        dataset.for_model(model)
    smaller = [{"name": "resize", "size": [4, 4]}]
    with pytest.raises(DataError, match=r"row 0: .* but its pixels fill 1\."):
        stores.dataset("qwen2_vl", image_transforms=smaller)[0]


def test_a_model_that_does_not_suit_the_images_is_refused(stores):
    llava, dataset = processor_and_model("llava")[1], stores.dataset("llava")
    other = copy.deepcopy(llava)
    other.config.vision_feature_select_strategy = "full"
    with pytest.raises(UsageError, match="has 4 image slots, but its pixels fill 5"):
        dataset.for_model(other)
    other.config.image_token_id = 7
    with pytest.raises(UsageError, match="puts its images at the id 7"):
        dataset.for_model(other)
    with pytest.raises(UsageError, match="needs image_sizes"):
        dataset.for_model(processor_and_model("llava_next")[1])
    text_model = transformers.LlamaForCausalLM(llava.config.text_config)
    with pytest.raises(UsageError, match=r"takes no images.*image_processor=False"):
        dataset.for_model(text_model)
    assert "pixel_values" in whole(dataset.for_model(text_model, checked=["images"]))


def test_images_are_not_packed_for_an_unknown_kind_of_mrope(stores):
    model = copy.deepcopy(processor_and_model("qwen2_vl")[1])
    model.config.model_type = "a_later_model"
    with pytest.raises(UsageError, match="does not know which positions"):
        stores.dataset("qwen2_vl", "packed rows").for_model(model)
    batch = whole(stores.dataset("qwen2_vl", "rows").for_model(model))
    expected = torch.cat([stores.logits("qwen2_vl", number) for number in range(6)])
    torch.testing.assert_close(real_logits(model, batch), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", PACKABLE)
def test_an_adapted_dataset_can_be_sent_to_a_worker(stores, family):
    dataset = stores.dataset(family, varlen=True).for_model(processor_and_model(family)[1])
    torch.testing.assert_close(whole(pickle.loads(pickle.dumps(dataset))), whole(dataset))
