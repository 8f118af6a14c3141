"""What the user names becomes inputs."""

import json
import os
import subprocess
import sys

import datasets
import fsspec
import pytest
from PIL import Image

from h5store.errors import UsageError
from h5store.preprocess.inputs.finding import find_inputs
from h5store.preprocess.inputs.input import ReadOptions
from h5store.preprocess.inputs.reading import look_ahead, records

ROWS = [{"text": f"row {number}"} for number in range(10)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def peek(inputs, count):
    return [record for _, _, record in look_ahead(inputs, count)]


def write(*paths):
    for path in paths:
        with fsspec.open(path, "w", auto_mkdir=True) as file:
            file.write(LINES)


def names(source, **arguments):
    return [input.name for input in find_inputs(source, ReadOptions(), **arguments)]


def read(source, **options):
    inputs = find_inputs(source, ReadOptions(**options))
    return [record for input in inputs for _, record in records(input)]


@pytest.mark.parametrize("root", ["data", "./.hidden/data", "memory:///finding/data"])
def test_a_folder_gives_its_data_files_in_order(root):
    data = ["a/z.txt", "b.jsonl", "license_texts.jsonl", "output/part-0"]
    other = ["README.md", "LICENSE-MIT", ".git/x.json", "a/.x.txt", "a/x.png", "out/manifest.json"]
    write(*(f"{root}/{path}" for path in other + data[::-1]))
    for source in (root, f"{root}/", f"{root}/*", f"{root}/**"):
        assert names(source, exclude=f"{root}/out") == [f"{root}/{path}" for path in data]
    assert names(f"{root}/**/*.txt") == [f"{root}/a/z.txt"]
    for path in ("README.md", "a/.x.txt"):
        assert read(f"{root}/{path}", format="text") == [{"text": LINES}]


def test_a_file_that_might_be_data_is_not_passed_over(tmp_path):
    write("data/a.jsonl")
    (tmp_path / "data/b.dat").write_text("text\nhello")
    with pytest.raises(UsageError, match=r"b\.dat.*--format"):
        names("data")
    assert read("data/b.dat", format="csv") == [{"text": "hello"}]


def test_links_are_followed_but_not_in_circles():
    write("data/a.jsonl", "other/b[1].jsonl")
    os.symlink("../other", "data/more")
    os.symlink("../data", "other/back")
    assert names("data") == ["data/a.jsonl", "data/more/b[1].jsonl"]
    assert read("other/b[1].jsonl") == ROWS


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gone.jsonl", "^gone.jsonl: no such file or folder. Check"),
        ("data/*.csv", "no such file"),
        ("memory://key:secret@gone/a.jsonl", "^memory://gone/a.jsonl: no such file"),
        ("org/gone", "no such file or folder, and no Hugging Face data set"),
        (["data", "./data/a.jsonl"], "twice"),
        ("out/a.jsonl", "output folder"),
        ("out", "output folder"),
        ("json", "^json: no such file or folder. Check"),
        ({"text": ["a"]}, "iterable of dicts"),
        ([], "No input"),
    ],
)
def test_wrong_sources_are_explained(source, message):
    write("data/a.jsonl", "out/a.jsonl")
    with pytest.raises(UsageError, match=message):
        names(source, exclude="out")


def test_the_output_folder_may_come_from_a_shell_wildcard():
    write("data/a.jsonl", "data/out/manifest.json")
    assert names(["data/a.jsonl", "data/out"], exclude="data/out") == ["data/a.jsonl"]


def test_unlike_rows_come_back_from_load_dataset_as_written(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": "007"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "b"}], "name": "c"}]},
    ]
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read("set") == read("hf:set") == read("hf:set", streaming=True) == rows


def test_data_set_options_are_not_ignored_for_files():
    write("a.jsonl")
    with pytest.raises(UsageError, match="--split"):
        read("a.jsonl", split="test")


@pytest.mark.parametrize("bad", [{"encoding": "klingon"}, {"delimiter": ";;"}, {"limit": 0}])
def test_wrong_options_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ReadOptions(**bad)


def test_peeking_loses_nothing_of_a_generator():
    def reusing_one_dict():
        record = {}
        for row in ROWS:
            record.update(row)
            yield record

    inputs = find_inputs(reusing_one_dict(), ReadOptions())
    assert [peek(inputs, count) for count in (3, 2, 50)] == [ROWS[:3], ROWS[:2], ROWS]
    assert list(records(inputs[0])) == list(enumerate(ROWS, 1))
    with pytest.raises(UsageError, match="only once"):
        list(records(inputs[0]))


def test_sources_of_different_kinds_mix(tmp_path):
    write("a.jsonl")
    dataset = datasets.Dataset.from_list(ROWS)
    assert read([dataset, ROWS, f"file://{tmp_path}/a.jsonl"]) == ROWS * 3
    assert read(tmp_path.glob("*.jsonl")) == ROWS


def test_load_dataset_with_config_split_and_streaming(tmp_path):
    write("set/one.jsonl", "set/two.jsonl")
    (tmp_path / "set/README.md").write_text(
        "---\nconfigs:\n- config_name: small\n  data_files: one.jsonl\n"
        "- config_name: big\n  data_files: '*.jsonl'\n---\n"
    )
    assert read("hf:set", dataset_config="small", split="train[60%:]") == ROWS[6:]
    assert read("hf:set", dataset_config="big", streaming=True) == ROWS * 2
    with pytest.raises(UsageError, match="--dataset-config"):
        read("hf:set")


def test_a_saved_data_set_is_read_by_split():
    whole = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=whole, test=whole.select([4, 2])).save_to_disk("sets/saved")
    assert read("sets/saved") == read("sets") == ROWS
    assert read("sets/saved", split="test+train[:1]") == [ROWS[4], ROWS[2], ROWS[0]]
    assert read("sets/saved/test") == [ROWS[4], ROWS[2]]
    with pytest.raises(UsageError, match="train, test"):
        read("sets/saved", split="dev")


def test_a_stream_starts_again_and_a_transform_runs():
    dataset = datasets.Dataset.from_list(ROWS)
    (stream,) = find_inputs(dataset.to_iterable_dataset(), ReadOptions())
    assert peek([stream], 2) == ROWS[:2]
    assert list(records(stream)) == list(records(stream)) == list(enumerate(ROWS, 1))
    mapped = dataset.to_iterable_dataset().map(lambda row: {"text": row["text"].title()})
    assert read(mapped)[1] == {"text": "Row 1"}
    loud = dataset.with_transform(lambda batch: {"text": [t.upper() for t in batch["text"]]})
    assert read(loud)[1] == {"text": "ROW 1"}


def test_class_names_are_kept_and_images_stay_encoded():
    features = datasets.Features(
        label=datasets.ClassLabel(names=["no", "yes"]), image=datasets.Image()
    )
    dataset = datasets.Dataset.from_dict(
        {"label": [1], "image": [Image.new("RGB", (2, 2))]}, features
    )
    dataset.to_parquet("a.parquet")
    for source in (dataset.with_format("numpy"), dataset.to_iterable_dataset(), "a.parquet"):
        (input,) = find_inputs(source, ReadOptions())
        ((_, record),) = records(input)
        assert input.class_names == {"label": ["no", "yes"]}
        assert record["label"] == 1
        assert record["image"]["bytes"].startswith(b"\x89PNG")
        assert record["image"]["path"] is None


def test_reading_json_lines_imports_nothing_heavy():
    write("a.jsonl")
    script = (
        "import sys; from h5store.preprocess import prepare\n"
        "prepare('a.jsonl', tokenizer='bytes', dry_run=True)\n"
        "assert not {'pyarrow', 'fsspec', 'datasets'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
