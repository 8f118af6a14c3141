import base64
import copy
import io

import datasets
import numpy as np
import pytest
from made import GPT2, pretrained, store_of, summary, targets
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer, CLIPImageProcessorPil, LlavaProcessor

import h5store
from h5store.preprocess import prepare

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PARTS_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role | upper }}: "
    "{% for part in turn.content %}{{ '<image>\\n' if part.type == 'image' else part.text }}"
    "{% endfor %}{{ eos_token if turn.role == 'assistant' else ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def picture(path, size=(40, 30), mode="RGB", kind=None):
    pixels = np.random.default_rng(0).integers(0, 255, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).convert(mode).save(path, kind)
    return path


def llava(image, *said):
    turns = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(said)]
    return {"conversations": turns} | ({"image": image} if image else {})


def ids(store, row=0):
    return store[row]["input_ids"][: store[row]["length"]].tolist()


def stated(folder, records, **settings):
    options = {"tokenizer": pretrained(GPT2), "image_tokens": 4, "seq_len": 48}
    chats = {"chat_template": "plain"} if "conversations" in records[0] else {}
    return store_of(folder, records, **options | chats | settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, "FacebookAI/roberta-base", "google-t5/t5-small"])
def test_slots_equal_the_llava_processors_and_are_no_targets(tmp_path, name):
    tokenizer = copy.deepcopy(pretrained(name))
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    pixels = CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    processor = LlavaProcessor(pixels, tokenizer, patch_size=14, chat_template=PARTS_TEMPLATE)
    processor.save_pretrained(tmp_path / "model")
    files = [picture(tmp_path / "a.jpg"), picture(tmp_path / "b.png", (20, 90))]
    record = llava(["a.jpg", "b.png"], "<image>\nWhat?", "A cat.", "<image>\nAnd?", "A dog.")
    records = [record, llava(None, "No image?", "None.")]
    store = store_of(tmp_path / "s", records, tokenizer=tmp_path / "model", seq_len=64)

    eos = tokenizer.eos_token
    text = f"USER: <image>\nWhat? ASSISTANT: A cat.{eos}USER: <image>\nAnd? ASSISTANT: A dog.{eos}"
    wanted = processor(text=text, images=list(map(Image.open, files)), add_special_tokens=False)
    assert ids(store) == wanted["input_ids"][0]
    assert [found.strip() for found in targets(store, 0)] == [f"A cat.{eos}", f"A dog.{eos}"]
    assert store.images(0) == [file.read_bytes() for file in files]
    assert store.images(1) == []
    assert summary(store)["notes"] == {}
    store.verify()


@pytest.mark.slow
def test_slots_that_depend_on_the_image_equal_smolvlms(tmp_path):
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    processor.image_processor.size = {"longest_edge": 1024}
    processor.save_pretrained(tmp_path / "model")
    chat = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
    ]
    files = [picture(tmp_path / "wide.png", (90, 20)), picture(tmp_path / "square.png", (30, 30))]
    records = [{"messages": chat, "images": [file.name]} for file in files]
    store = store_of(tmp_path / "s", records, tokenizer=tmp_path / "model", seq_len=512)
    text = processor.apply_chat_template(chat)
    for row, file in enumerate(files):
        assert ids(store, row) == processor(text=text, images=[Image.open(file)])["input_ids"][0]
        assert targets(store, row) == [" Noise.<end_of_utterance>"]
    assert len(ids(store, 0)) != len(ids(store, 1))


@pytest.mark.slow
def test_a_stated_count_adds_the_token_to_the_stores_tokenizer_alone(tmp_path):
    picture(tmp_path / "a.png")
    store = stated(tmp_path / "s", [llava("a.png", "Draw.", "Here <image> it is.")])
    assert ids(store).count(50_257) == 4
    assert targets(store, 0) == [" Here ", " it is.<|endoftext|>"]
    assert "Resize the model's embeddings" in summary(store)["warnings"][-1]
    assert len(AutoTokenizer.from_pretrained(store.info()["tokenizer_dir"])) == 50_258
    assert len(pretrained(GPT2)) == 50_257


@pytest.mark.slow
def test_captions_and_questions_get_their_tags(tmp_path):
    picture(tmp_path / "a.png")
    caption = stated(tmp_path / "c", [{"image": "a.png", "caption": "Noise."}])
    assert caption.decode(ids(caption)) == "<image>" * 4 + "\nNoise.<|endoftext|>"
    assert targets(caption, 0) == ["Noise.<|endoftext|>"]
    record = {"image": "a.png", "question": "What?", "answer": "Noise."}
    for task in (None, "chat"):
        template = {"chat_template": "plain"} if task else {}
        question = stated(tmp_path / f"q{task}", [record], task=task, **template)
        assert "<image>" * 4 + "\nWhat?" in question.decode(ids(question))


def test_images_may_be_in_the_records(tmp_path):
    data = picture(tmp_path / "a.png").read_bytes()
    given = [
        data,
        Image.open(tmp_path / "a.png"),
        "data:image/png;base64," + base64.b64encode(data).decode(),
    ]
    options = {"tokenizer": pretrained(GPT2), "image_tokens": 2, "seq_len": 8}
    listed = prepare([{"image": one, "text": "x"} for one in given], tmp_path / "l", **options)
    table = datasets.Dataset.from_dict({"image": [given[1]], "caption": ["x"]})
    cells = prepare(table, tmp_path / "d", **options)
    for [stored] in [*map(listed.images, range(3)), cells.images(0)]:
        assert Image.open(io.BytesIO(stored)).tobytes() == given[1].tobytes()


def test_packed_rows_and_single_turns_keep_their_own_images(tmp_path):
    a, b = (picture(tmp_path / f"{n}.png", (n, n)).read_bytes() for n in (5, 6))
    records = [
        llava("5.png", "<image>", "a"),
        llava(None, "q", "b"),
        llava("6.png", "<image>", "c"),
    ]
    packed = stated(tmp_path / "packed", records, packing="best-fit")
    assert (len(packed), packed.images(0)) == (1, [a, b])
    record = llava(["5.png", "6.png"], "<image>", "a", "<image>", "b")
    turns = stated(tmp_path / "turns", [record], per_turn=True)
    assert [turns.images(0), turns.images(1)] == [[a], [a, b]]


def test_every_bad_image_is_found_while_preparing(tmp_path):
    (folder := tmp_path / "images").mkdir()
    whole = picture(folder / "good.jpg", (200, 200)).read_bytes()
    (folder / "cut.jpg").write_bytes(whole[: len(whole) * 6 // 10])
    (folder / "text.jpg").write_text("not found")
    picture(folder / "gif.jpg", kind="GIF")
    picture(folder / "grey.png", mode="L")
    picture(folder / "rgba.png", mode="RGBA")
    picture(tmp_path / "outside.png")
    Image.new("1", (14_000, 14_000)).save(folder / "huge.png")
    names = ["good.jpg", "gif.jpg", "grey.png", "rgba.png"]
    names += ["gone.jpg", "cut.jpg", "text.jpg", "huge.png", "../outside.png"]
    records = [llava(name, "<image>\nWhat?", "That.") for name in names]
    records += [llava(["good.jpg"] * 2, "<image>", "Two."), llava(None, "<image>", "None.")]
    records += [llava("good.jpg", "No tag.", "One.")]

    with pytest.raises(h5store.DataError) as raised:
        stated(tmp_path / "s", records, image_dir=folder)
    assert all(f"s.jsonl, line {line}: " in str(raised.value) for line in range(5, 13))
    store = stated(tmp_path / "s", records, image_dir=folder, on_error="skip")
    assert [one["reason"] for one in store.rejected()] == [
        *["missing image", "bad image", "bad image", "image too large"],
        *["image outside the folder", *["tags and images differ"] * 3],
    ]
    assert [store.images(row) for row in range(4)] == [
        [(folder / n).read_bytes()] for n in names[:4]
    ]


def test_a_row_never_ends_within_an_image(tmp_path):
    picture(tmp_path / "a.png")
    late = llava("a.png", "Hi", "Yo", "<image>", "A long reply that does not fit.")
    early = llava("a.png", "<image>", "A long reply that does not fit in the row at all.")
    store = stated(tmp_path / "s", [late, early], seq_len=15, overlong="truncate")
    assert [(one["line"], one["reason"]) for one in store.rejected()] == [
        (1, "an image would be cut")
    ]
    assert ids(store).count(50_257) == 4


def test_paths_are_kept_relative_and_cannot_lead_out(tmp_path):
    (tmp_path / "images" / "deep").mkdir(parents=True)
    inside = picture(tmp_path / "images" / "deep" / "a.png")
    (tmp_path / "images" / "link.png").symlink_to(picture(tmp_path / "secret.png"))
    records = [
        llava(name, "<image>", "a") for name in (str(inside), "deep/../deep/a.png", "link.png")
    ]
    options = {"image_dir": tmp_path / "images", "image_mode": "paths", "on_error": "skip"}
    store = stated(tmp_path / "s", records, **options)
    assert [store.images(row) for row in range(len(store))] == [["deep/a.png"]] * 2
    assert [one["line"] for one in store.rejected()] == [3]


@pytest.mark.slow
def test_an_image_is_never_dropped_in_silence(tmp_path):
    picture(tmp_path / "a.png")
    records = [llava(None, "q", "a")] * 100 + [llava("a.png", "<image>", "a")]
    with pytest.raises(h5store.DataError, match=r"line 101: it has an image.*--image-dir"):
        store_of(tmp_path / "late", records, seq_len=64)
    with pytest.raises(h5store.UsageError, match=r"--processor.*--image-tokens"):
        store_of(tmp_path / "s", records[-1:], tokenizer=GPT2)
    with pytest.raises(h5store.UsageError, match="bytes tokenizer has no image token"):
        store_of(tmp_path / "s", [{"chosen": "a", "rejected": "b", "images": ["a.png"]}])
    with pytest.raises(h5store.UsageError, match="--image-column picture"):
        store_of(tmp_path / "s", [{"prompt": "q", "completion": "a", "picture": "a.png"}])

    part = {"type": "image", "image": "b.png"}
    twice = [llava("a.png", "<image>", "a") | {"images": ["b.png"]}, llava("a.png", [part], "a")]
    with pytest.raises(h5store.DataError, match=r"(?s)line 1: it has both.*line 2: its turns and"):
        stated(tmp_path / "twice", twice)


def test_a_loaded_processor_serves_as_the_processor_or_the_tokenizer(tmp_path):
    tokenizer = copy.deepcopy(pretrained("google-t5/t5-small"))
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    pixels = CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    processor = LlavaProcessor(pixels, tokenizer, patch_size=14, chat_template=PARTS_TEMPLATE)
    image = Image.open(picture(tmp_path / "a.jpg"))
    text = "USER: <image>\nWhat? ASSISTANT: A cat.</s>"
    wanted = processor(text=text, images=[image], add_special_tokens=False)["input_ids"][0]
    records = [llava("a.jpg", "<image>\nWhat?", "A cat.")]
    for name, given in [
        ("a", {"tokenizer": processor}),
        ("b", {"tokenizer": None, "processor": processor}),
    ]:
        assert ids(store_of(tmp_path / name, records, seq_len=None, **given)) == wanted
