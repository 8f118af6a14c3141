"""Put a run's figures in the repository: a few on the users' page, and all in results.md."""

import json
import re
import shutil
import sys

from benchmarks import chart, report
from benchmarks.peers import ROOT

_ANY_PEER = "Megatron-Core|LitData|Grain|HF datasets|Mosaic Streaming|datatrove"

# A title, a unit and the peers to choose the best from, of which the first and last are patterns.
_HEADLINES = [
    (r"Prepare .* of JSONL, --compact", "s", _ANY_PEER),
    (r"Prepare .* of JSONL, --compact, largest process", "MB", _ANY_PEER),
    (r"Prepare .* of chat", "s", _ANY_PEER),
    (r"Load, in process", "M tokens/s", _ANY_PEER),
    (r"Load, 2 workers", "M tokens/s", "Megatron, same transport"),
    (r"Load, cold cache, shuffle_window", "M tokens/s", _ANY_PEER),
    (r"Load, documents by concat", "M tokens/s", "plain rows"),
    (r"Load short chats, best-fit", "M tokens/s", _ANY_PEER),
    (r"Resume in .*, with opening .*", "s", ""),
    (r"Resume in .*, with opening .*", "MB", ""),
    (r"Disk, --compact", "bytes/token", _ANY_PEER),
    (r"Disk, --compress, GPT-2", "bytes/token", ""),
]


def copy_figures(folder):
    results = json.loads((folder / "results.json").read_text())
    page = ROOT / "docs" / "benchmarks.md"
    before, _, after = re.split(r"<!-- /?figures -->", page.read_text())
    page.write_text(f"{before}<!-- figures -->\n{figures(results)}\n<!-- /figures -->{after}")
    shutil.copy(folder / "benchmarks.svg", page.parent)
    shutil.copy(folder / "results.md", ROOT / "benchmarks")
    print(
        "Wrote docs/benchmarks.md and benchmarks/results.md. Compare README.md's table with them."
    )


def figures(results):
    rows = [row for result in results.values() for row in result["rows"] if "error" not in row]
    lines = [("Measurement", "Unit", "h5store", "Against", "Its value")]
    for title, unit, peers in _HEADLINES:
        found = [
            row
            for row in rows
            if re.fullmatch(title, row["title"])
            and row["unit"] == unit
            and re.fullmatch(peers, row["peer"] or "")
        ]
        if not found:
            sys.exit(f"Nothing was published, since no figure in {unit} is called {title!r}.")
        best = min(found, key=lambda row: row["ratio"] or 0)
        value, other = chart.figure(best["value"]), chart.figure(best["peer_value"])
        lines.append((best["title"], unit, value, best["peer"] or "", other))
    setting = report.facts(results, ("date", "machine", "versions", "peers"))
    return f"{report.table(lines)}\n\n{setting}"
