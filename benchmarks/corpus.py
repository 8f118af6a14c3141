"""The inputs, all made from Debian's linux-doc and dict-gcide with fixed seeds."""

import gzip
import json
import random
import re
import string
from collections import Counter
from pathlib import Path

from benchmarks.measuring import Failure

SEQ_LEN, BATCH, COPIES = 2048, 32, 10
GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"

_LINUX = Path("/usr/share/doc/linux-doc/Documentation")
_GCIDE = Path("/usr/share/dictd/gcide.dict.dz")
_QUICK_SHARE = 64
_WORD = re.compile(r"([A-Za-z]+)")
_QUESTIONS = ("What does {} mean?", "Define {}.", "Look up {} for me.", "And {}?")


def tokenizer(run, name):
    """A tokenizer as a folder, so that no timing includes the network."""

    def make(folder):
        from transformers import AutoTokenizer

        AutoTokenizer.from_pretrained(name).save_pretrained(folder)

    return run.made(f"inputs/{Path(name).name}", make)


def text(run):
    """Every document once, shuffled. In two files, since datatrove runs one task a file."""

    def make(folder):
        documents = _shuffled(run, _manuals() + [entry for _, entry in _entries()])
        for part in range(2):
            _write(folder / f"{part}.jsonl", "text", documents[part::2])

    return run.made("inputs/text", make)


def manuals(run):
    """The Linux manuals alone, whose lengths are spread as those of web pages are."""

    def make(folder):
        _write(folder / "0.jsonl", "text", _shuffled(run, _manuals()))

    return run.made("inputs/manuals", make)


def large(run):
    """The text, and nine variants that each bring words of their own."""

    def make(folder):
        documents = list(_read(text(run)))
        counts = Counter(word for document in documents for word in _WORD.findall(document))
        cut = [_around_rare_words(document, counts) for document in documents]
        _write(folder / "0.jsonl", "text", documents)
        for copy in range(1, COPIES):
            rng = random.Random(copy)
            rng.shuffle(cut)
            _write(folder / f"{copy}.jsonl", "text", (_variant(parts, rng) for parts in cut))

    return run.made("inputs/large", make)


def one_document(run):
    """The first 100 MB of the large text as a single document."""

    def make(folder):
        data, size = bytearray(), document_size(run)
        for document in _read(large(run)):
            data += f"{document}\n\n".encode()
            if len(data) >= size:
                break
        _write(folder / "0.jsonl", "text", [data[:size].decode(errors="ignore")])

    return run.made("inputs/document", make)


def document_size(run):
    return 10**8 // (_QUICK_SHARE if run.quick else 1)


def conversations(run):
    """One to four questions about words, each answered by its entry. No entry is used twice."""

    def make(folder):
        entries, rng, found = _shuffled(run, _entries()), random.Random(0), []
        while entries:
            turns = [("system", "Answer from the dictionary.")] if rng.random() < 0.3 else []
            for word, entry in (entries.pop() for _ in range(min(len(entries), rng.randint(1, 4)))):
                turns += [("user", rng.choice(_QUESTIONS).format(word)), ("assistant", entry)]
            found.append([{"role": role, "content": content} for role, content in turns])
        _write(folder / "0.jsonl", "messages", found)

    return run.made("inputs/chat", make)


def paths(folder):
    return sorted(map(str, Path(folder).glob("*.jsonl")))


def _installed(path):
    if not path.exists():
        raise Failure(f"{path} is missing. Run: apt-get install linux-doc dict-gcide")
    return path


def _manuals():
    found = sorted(_installed(_LINUX).rglob("*"))
    return [
        (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
        .decode(errors="replace")
        .strip()
        for path in found
        if path.name.removesuffix(".gz").endswith((".rst", ".txt", ".yaml"))
    ]


def _entries():
    """The dictionary's entries, each with its first headword. The index counts in base 64."""
    data = gzip.decompress(_installed(_GCIDE).read_bytes())
    digits = string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/"
    words = {}
    for line in _GCIDE.with_name("gcide.index").read_text(errors="replace").splitlines():
        word, *numbers = line.split("\t")
        span = (sum(digits.index(d) * 64**i for i, d in enumerate(n[::-1])) for n in numbers)
        words.setdefault(tuple(span), word)
    return [
        (word, data[start : start + size].decode(errors="replace").strip())
        for (start, size), word in words.items()
    ]


def _shuffled(run, items):
    items = [item for item in items if item]
    random.Random(0).shuffle(items)
    return items[:: _QUICK_SHARE if run.quick else 1]


def _around_rare_words(document, counts):
    """Cut a document so that its odd parts are the words that the corpus has only once."""
    parts, start = [], 0
    for word in _WORD.finditer(document):
        if counts[word[0]] == 1:
            parts += [document[start : word.start()], word[0]]
            start = word.end()
    return [*parts, document[start:]]


def _variant(parts, rng):
    # More real text would bring unseen words about as often as this text has words seen once
    # (Good-Turing). Respelling just those makes a tokenizer's word cache miss at that rate.
    parts = parts.copy()
    for i in range(1, len(parts), 2):
        at = rng.randint(1, len(parts[i]))
        parts[i] = parts[i][:at] + rng.choice(string.ascii_lowercase) + parts[i][at:]
    lines = "".join(parts).split("\n")
    rng.shuffle(lines)
    return "\n".join(lines).strip()


def _read(folder):
    for path in paths(folder):
        with open(path, "rb") as file:
            yield from (json.loads(line)["text"] for line in file)


def _write(path, column, values):
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({column: value}, ensure_ascii=False) + "\n" for value in values)
