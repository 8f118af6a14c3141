"""The code in the README and the docs runs, and their links lead somewhere."""

import itertools
import json
import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import jsonschema
import pytest
import torch
import yaml
from made import jsonl
from transformers import LlamaConfig, LlamaForCausalLM

from h5store.preprocess import prepare

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```(python|sh)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def lay_out():
    """Make the files that the pages take for granted."""
    texts = [text for topic in topics.values() for text in topic.split("\n\n") if len(text) > 60]
    jsonl(Path("corpus.jsonl"), texts[:400])
    jsonl(Path("code.jsonl"), texts[400:600])
    rated = [
        {"text": text, "score": number % 5, "language": ["en", "de", "fr"][number % 3]}
        for number, text in enumerate(texts[:400])
    ]
    jsonl(Path("rated.jsonl"), rated)
    chats = [
        [{"role": "user", "content": text[:20]}, {"role": "assistant", "content": text[20:45]}]
        for text in texts[:100]
    ]
    jsonl(Path("chat.jsonl"), [{"messages": chat} for chat in chats])
    for name, file in [("web", "corpus.jsonl"), ("code", "code.jsonl"), ("chat", "chat.jsonl")]:
        prepare(file, f"data/{name}", tokenizer="bytes")
    prepare("rated.jsonl", "data/rated", tokenizer="bytes", keep_columns=["score", "language"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    lay_out()
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=257, num_hidden_layers=1, **sizes))
    names = {"torch": torch, "model": model, "__name__": "page"}
    for _, language, code in BLOCK.findall(page.read_text()):
        code = textwrap.dedent(code)
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            done = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
            assert done.returncode == 0, f"{code}\n{done.stderr}"


def test_links_lead_to_files_and_headings():
    broken = []
    for page in [*PAGES, ROOT / "benchmarks" / "README.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            text = target.read_text() if anchor and target.is_file() else ""
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_source_names_only_pages_that_exist():
    folders = ("h5store", "preprocess", "loaders", "examples", "benchmarks")
    source = "".join(path.read_text() for name in folders for path in (ROOT / name).rglob("*.py"))
    named = re.findall(r"docs/\w+\.md", source)
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_reference_is_current():
    reference = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    assert reference["PAGE"].read_text() == reference["page"](), "Run `make reference`."


def test_the_published_schema_is_current_and_takes_the_pages_runs(run):
    schema = json.loads((ROOT / "docs" / "run.schema.json").read_text())
    current = json.loads(run("plan", "--schema")[1])
    for name, model in current["$defs"].items():  # each pydantic words the rest in its own way
        assert list(schema["$defs"][name]["properties"]) == list(model["properties"])
    assert list(schema["properties"]) == list(current["properties"])
    files = [re.findall(r"<<END\n(.*?)^END", page.read_text(), re.S | re.M) for page in PAGES]
    assert sum(map(len, files)) >= 3
    for text in itertools.chain(*files):
        jsonschema.validate(yaml.safe_load(text), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text.replace("seq_len", "seqlen")), schema)
