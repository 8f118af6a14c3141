import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from made import command, numbers, store_of
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

import h5store

MARKUP = "</pre><script>document.title='run'</script><img src=x onerror=\"alert(1)\">&amp;\x1b"


class Page(HTMLParser):
    """Every element as a dict of its attributes, `tag` and `text`."""

    def __init__(self, source):
        super().__init__()
        self.elements, self.open = [], []
        self.feed(source)
        self.text = self.all("body")[0]["text"]

    def handle_starttag(self, tag, attributes):
        self.elements.append(dict(attributes) | {"tag": tag, "text": ""})
        if tag not in ("meta", "img"):
            self.open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self.open.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self.open:
            element["text"] += data

    def all(self, name):
        return [one for one in self.elements if name in (one["tag"], one.get("class"))]

    def texts(self, name):
        return [one["text"] for one in self.all(name)]

    def bars(self):
        """Return the bars that are not empty, as they describe themselves."""
        return [one["title"] for one in self.all("i") if ": 0 " not in one["title"]]


@pytest.fixture
def report(tmp_path):
    def report(store, **options):
        h5store.write_report(store, tmp_path / "report.html", **options)
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return report


def picture(color):
    Image.new("RGB", (640, 480), color).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def image_store(folder, **settings):
    from transformers import GPT2Tokenizer

    vocabulary = {letter: id for id, letter in enumerate([*ByteLevel.alphabet(), "<|endoftext|>"])}
    settings["tokenizer"] = GPT2Tokenizer(vocab=vocabulary, merges=[])
    (folder / "red.png").write_bytes(picture("red"))
    records = [{"image": "red.png", "caption": "A red field."}]
    return store_of(folder / "store", records, seq_len=24, image_tokens=6, **settings)


def test_counts_charts_and_drops_are_those_of_the_input(tmp_path, report):
    pairs = [("abc", "de"), ("a", "bcdefgh"), ("too", "long" * 9)]
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    records.append({"prompt": "alone"})
    page = report(store_of(tmp_path / "store", records, on_error="skip", overlong="drop"))
    assert page.texts("b") == ["2", "2", "15", "73.3%", "53.1%", "72.7%"]
    assert page.bars()[:2] == ["6 to 6: 1 rows", "9 to 9: 1 rows"]
    assert page.texts("mark")[1:] == ["de<eos>", "bcdefgh<eos>"]
    assert page.texts("pre")[0] == "abcde<eos>10 padding"
    assert "longer than a row140" in page.texts("tr")
    assert any("store.jsonl, line 4" in line for line in page.texts("tr"))
    assert any("bad record" in text for text in page.texts("warning"))
    assert "From all 2 rows" in page.text


def test_packed_documents_are_measured_and_marked(tmp_path, report):
    page = report(store_of(tmp_path / "store", ["abcd", "efg", "hij"], packing="best-fit"))
    assert {"4 to 4: 2 documents", "5 to 5: 1 documents"} < set(page.bars())
    assert len(page.all("start")) == 3 + 1  # one is the legend's
    assert "store.jsonl, lines 1, 2, 3" in page.text


@pytest.mark.parametrize(
    ("record", "settings", "marked", "charts"),
    [
        ({"prompt": "p", "chosen": "yes", "rejected": "no"}, {}, ["yes<eos>", "no<eos>"], "Chosen"),
        ({"prompt": "in", "completion": "out"}, {"task": "seq2seq"}, ["out<eos>"], "Target tokens"),
        ({"text": "fine", "label": "good"}, {}, ["good"], "Classes"),
    ],
)
def test_each_layout_shows_its_targets(tmp_path, report, record, settings, marked, charts):
    page = report(store_of(tmp_path / "store", [record], **settings))
    assert page.texts("mark")[1:] == marked
    assert charts in page.text


def test_a_store_of_ones_own_fields_shows_their_values(tmp_path, report):
    fields = {"score": ("float64", ()), "pixels": ("uint8", (50, 50)), "void": ("float32", ())}
    with h5store.Writer(tmp_path / "store", fields) as writer:
        scores, pixels = np.array([-1e308, 1e308, np.nan]), np.full((3, 50, 50), 255, np.uint8)
        writer.add_batch({"score": scores, "pixels": pixels, "void": np.full(3, np.inf, "f4")})
    page = report(writer.store)
    assert "least -1e+308" in page.text and "1 not finite" in page.text
    assert "255 to 255: 3 rows" in page.bars()
    assert "No value is finite" in page.text


def test_joined_and_recut_stores_are_counted_as_they_are_read(tmp_path, report):
    stores = [store_of(tmp_path / name, ["x" * 20, ""]).path for name in "ab"]
    page = report(h5store.open(stores, seq_len=10))
    assert page.texts("b") == ["6", "42", "100.0%", "30.0%"]
    assert "empty20" in page.texts("tr")


def test_a_big_store_is_sampled_evenly_and_says_so(tmp_path, report):
    store = numbers(tmp_path / "store", 200_000, shard_rows=50_000)
    page = report(store)
    assert "a random sample of 5,000 of the 200,000 rows" in page.text
    counts = [int(bar.split()[-2]) for bar in page.bars()]
    assert sum(counts) == 5000
    assert 100 < min(counts) <= max(counts) < 220
    assert len(page.all("article")) == 12
    assert report(store).elements == page.elements


def test_estimates_are_marked_and_long_rows_are_cut(tmp_path, report):
    store = store_of(tmp_path / "store", ["x" * 29_999], seq_len=30_000)
    assert "10,004 more characters" in report(store).text
    store = store_of(tmp_path / "short", ["x" * 11_999])
    assert "≈ 12,000" in report(h5store.open(store, seq_len=2)).texts("b")


@pytest.mark.parametrize("mode", ["embedded", "paths"])
def test_images_are_shown_as_thumbnails(tmp_path, report, mode):
    page = report(image_store(tmp_path, image_mode=mode), image_dir=tmp_path)
    [source] = [image["src"] for image in page.all("img")]
    thumbnail = Image.open(io.BytesIO(base64.b64decode(source.split(",")[1])))
    assert thumbnail.size == (320, 240)
    assert thumbnail.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)
    assert "<image> × 6" in page.texts("aside")


def test_an_image_that_cannot_be_shown_is_named(tmp_path, report):
    store = image_store(tmp_path, image_mode="paths")
    assert "red.png (pass --image-dir" in report(store).text
    assert "red.png (not found" in report(store, image_dir=store.path).text
    (tmp_path / "red.png").write_text("<svg/>")
    assert "red.png (cannot be decoded" in report(store, image_dir=tmp_path).text


@pytest.mark.parametrize("kind", ["pretrain", "vsl_finetune", "dpo", "mlm", "llava", "corpus"])
def test_model_zoo_shards_are_reported(zoo_samples, report, kind):
    folder = zoo_samples / kind
    store = h5store.open(folder, seq_len=16 if kind == "corpus" else None)
    page = report(store, image_dir=folder / "images" if kind == "llava" else None)
    assert page.texts("b")[0] == f"{len(store):,}"
    assert "These are ids" in page.text
    assert len(page.all("mark")) > 1
    assert bool(page.all("img")) == (kind == "llava")
    assert "word" in report(store, decode=lambda ids: "word " * len(ids)).texts("pre")[0]


@pytest.fixture
def marked_up(tmp_path):
    """A store with markup in its path, its text, its class names and a rejected record."""
    (folder := tmp_path / "<u>").mkdir()
    records = [{"text": MARKUP, "label": MARKUP}, {"text": [MARKUP], "label": "plain"}]
    return store_of(folder / "<script>", records, seq_len=128, on_error="skip")


def assert_only_text(page):
    assert not {"script", "img", "u", "link", "a"} & {one["tag"] for one in page.elements}
    assert page.texts("pre")[0].startswith(MARKUP.replace("\x1b", "\\x1b"))
    assert page.texts("title")[0].endswith("<u>/<script> · h5store report")


def test_users_text_stays_text_and_the_page_fetches_nothing(marked_up, report):
    page = report(marked_up)
    assert_only_text(page)
    assert not re.search(r"url\(|@import", page.texts("style")[0])
    assert any("default-src 'none'" in one.get("content", "") for one in page.all("meta"))


def chromium(folder, *arguments):
    names = "chromium", "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    line = [program, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder}"]
    return subprocess.run([*line, *arguments], capture_output=True, check=True).stdout.decode()


def test_a_browser_runs_nothing_of_the_users(marked_up, report, tmp_path):
    report(marked_up)
    address = (tmp_path / "report.html").as_uri()
    assert_only_text(Page(chromium(tmp_path / "profile", "--dump-dom", address)))


def test_a_browser_draws_the_bars_the_targets_and_the_image(report, tmp_path):
    report(image_store(tmp_path))
    shot, address = tmp_path / "shot.png", (tmp_path / "report.html").as_uri()
    chromium(tmp_path / "profile", f"--screenshot={shot}", "--window-size=1200,1400", address)
    pixels = np.asarray(Image.open(shot).convert("RGB"), int)

    def area(*colors):  # the light and the dark theme's
        return sum((abs(pixels - color).max(axis=2) < 4).sum() for color in colors)

    assert area((0x3F, 0x6F, 0xD1), (0x6F, 0x9B, 0xF0)) > 1000
    assert area((0xC9, 0xEF, 0xD2), (0x1F, 0x51, 0x33)) > 1000
    assert area((255, 0, 0)) > 10_000


def test_a_browser_draws_a_plan_and_keeps_its_names_as_text(run, tmp_path):
    name = '"><script>document.title="run"</script><img src=x onerror=alert(1)>'
    store = store_of(tmp_path / "s", ["some text"] * 50, seq_len=None)
    stages = [{"steps": 5, "seq_len": 8, "global_batch_size": 2}, {"seq_len": None}]
    file, page = tmp_path / "<b>.yaml", tmp_path / "plan.html"
    sources = {name: {"path": store.path}, "other": {"path": store.path}}
    file.write_text(json.dumps({"sources": sources, "stages": stages}))
    assert run("plan", file, "--html", page)[0] == 0
    shown = Page(chromium(tmp_path / "profile", "--dump-dom", page.as_uri()))
    assert not shown.all("script") + shown.all("img") + shown.all("b")
    assert name in shown.texts("td") and str(file) in shown.texts("h1")
    shot = tmp_path / "shot.png"
    chromium(tmp_path / "profile", f"--screenshot={shot}", "--window-size=1200,900", page.as_uri())
    pixels = np.asarray(Image.open(shot).convert("RGB"), int)
    assert (np.ptp(pixels, axis=2) > 100).sum() > 200_000


def test_the_command_writes_one_file_or_none(tmp_path):
    store, out = store_of(tmp_path / "store", ["some text"]), tmp_path / "pages" / "out.html"
    assert command("report", store.path, "--out", out, "--rows", 1).returncode == 0
    written = out.read_bytes()
    assert "some text<eos>" in Page(written.decode()).texts("mark")
    next((tmp_path / "store").glob("*.h5")).write_bytes(b"cut")
    failed = command("report", store.path, "--out", out)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert (os.listdir(out.parent), out.read_bytes()) == (["out.html"], written)


@pytest.mark.parametrize(
    "options", [{"out": "."}, {"out": "memory://a"}, {"rows": -1}, {"image_dir": "no"}]
)
def test_bad_arguments_are_refused(tmp_path, options):
    with pytest.raises(h5store.UsageError):
        h5store.write_report(numbers(tmp_path / "s", 1), **{"out": tmp_path / "out"} | options)


def test_importing_the_report_is_cheap():
    code = "import sys, h5store; h5store.write_report; print({'torch', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
