"""Turn measurements into rows with targets, and rows into text, JSON and Markdown."""

import datetime
import json
import math
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

from benchmarks import chart, peers

_LABELS = {
    "megatron": "Megatron-Core",
    "megatron_narrow": "Megatron, same transport",
    "litdata": "LitData",
    "grain": "Grain",
    "datasets": "HF datasets",
    "transformers": "transformers' batch call",
    "mosaic": "Mosaic Streaming",
    "memmap": "bare memmap",
    "memmap_random": "memmap, MADV_RANDOM",
    "h5py": "h5py, virtual dataset",
}
_REFERENCES = "memmap", "memmap_random", "megatron_narrow"  # shown, but no library as advised
_OURS = "h5store torch numpy h5py transformers tokenizers fastokens tokie"
_THEIRS = "megatron-core litdata grain datasets torchdata mosaicml-streaming datatrove"
_HEADER = "Measurement", "Unit", "h5store", "Against", "Its value", "Ratio", "Target", "Result"


def row(title, unit, value, peer=None, other=None, *, least=None, most=None, under=None, **more):
    """One line of the report. A target is for the ratio if there is a peer, else for the value."""
    ratio = more.pop("ratio", value / other if other else None)
    judged, sign = (ratio, "x") if peer else (value, "")
    target = met = None
    if least is not None:
        target, met = f">= {least}{sign}", None if judged is None else judged >= least
    elif most is not None:
        target, met = f"<= {most}{sign}", judged <= most
    elif under is not None:
        target, met = f"< {under}{sign}", judged < under
    found = {"title": title, "unit": unit, "value": value, "peer": peer, "peer_value": other}
    return found | {"ratio": ratio, "target": target, "met": met} | more


def against(title, unit, found, key, targets=None, chart=False):
    """A row for each peer, and one for the "fastest" if it has a target. Above 1, h5store leads."""
    targets, ours = targets or {}, found["h5store"]

    def versus(name, label, **more):
        if error := found[name].get("error"):
            return row(title, unit, ours[key], label, error=error, **more)
        mine, theirs = ours[key], found[name][key]
        ratio = mine / theirs if unit.endswith("/s") else theirs / mine
        runs = {"runs": ours["runs"][key], "peer_runs": found[name]["runs"][key]}
        return row(title, unit, mine, label, theirs, ratio=ratio, **runs, **more)

    names = [name for name in found if name != "h5store"]
    rows = {}
    for name in names:
        bar = chart and ("reference" if name in _REFERENCES else "peer")
        rows[name] = versus(name, _LABELS.get(name, name), least=targets.get(name), chart=bar)
    yield from rows.values()
    if "fastest" in targets:
        rivals = [name for name in names if name not in _REFERENCES]
        best = min(rivals, key=lambda name: rows[name]["ratio"] or math.inf)
        whole = all(rows[name]["ratio"] for name in rivals)
        label = f"fastest peer{'' if whole else ' that ran'}: {rows[best]['peer']}"
        yield versus(best, label, least=targets["fastest"])


def agreed(found):
    """Turn a peer whose output is not h5store's into an error."""
    ours = found["h5store"]["output"]
    return {
        name: result
        if result.get("output", ours) == ours
        else {"error": f"it wrote {result['output']}, and h5store {ours}"}
        for name, result in found.items()
    }


def power(number):
    return f"10^{round(math.log10(number))}"


def setting(run):
    """When, where and with what a section is measured."""
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    mount = _output("findmnt", "-nro", "FSTYPE,SOURCE", "--target", run.folder).split()
    ahead = mount and _output("lsblk", "-ndo", "RA", mount[-1])
    site = [str(path) for path in peers.PYTHON.parent.parent.glob("lib/*/site-packages")]
    return {
        "date": datetime.date.today().isoformat(),
        "commit": _output("git", "describe", "--always", "--dirty"),
        "load_average": round(os.getloadavg()[0], 1),
        "machine": f"{cores} cores of {cpu[1] if cpu else platform.machine()}"
        f", {memory:.0f} GiB, {mount[0] if mount else '?'} with {ahead or '?'} KiB of read-ahead"
        f", Linux {platform.release().split('-')[0]}, Python {platform.python_version()}",
        "versions": _versions(_OURS),
        "peers": _versions(f"{_THEIRS} torch numpy transformers tokenizers", path=site),
        "text": _output(
            "dpkg-query", "-W", "-f", "${Package} ${Version}, ", "linux-doc", "dict-gcide"
        ).rstrip(","),
    }


def save(run, section, rows, setting):
    body = setting | {"peers_reused": run.reused, "rows": rows}
    (run.folder / "results" / f"{section}.json").write_text(json.dumps(body, indent=1))


def write(run, sections, shown):
    """Write all sections measured so far, and print `shown`. Return whether any of those failed."""
    paths = {name: run.folder / "results" / f"{name}.json" for name in sections}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    rows = [row for result in results.values() for row in result["rows"]]
    (run.folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (run.folder / "results.md").write_text(_markdown(run, results, rows))
    (run.folder / "benchmarks.svg").write_text(chart.draw(rows))

    results = {name: result for name, result in results.items() if name in shown}
    rows = [row for result in results.values() for row in result["rows"]]
    lines = [_HEADER, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print("", *_warnings(run, results), sep="\n")
    print("Took", ", ".join(f"{name} {result['seconds']} s" for name, result in results.items()))
    print(f"Wrote results.md, results.json and benchmarks.svg in {os.path.relpath(run.folder)}")
    return any("error" in row for row in rows)


def table(lines):
    lines = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def facts(results, keys):
    """A Markdown list of when, where and with what the sections were measured."""
    each = {key: dict.fromkeys(section[key] for section in results.values()) for key in keys}
    return "\n".join(f"- {key.capitalize()}: {'; '.join(found)}" for key, found in each.items())


def _markdown(run, results, rows):
    # Without a target, the last two columns would be empty.
    others = [_HEADER[:-2], *(_cells(row)[:-2] for row in rows if not row["target"])]
    targets = [_HEADER, *(_cells(row) for row in rows if row["target"])]
    setting = facts(results, ("date", "commit", "machine", "versions", "peers", "text"))
    parts = ["# Every figure, and its target", *_warnings(run, results)]
    parts += ["## Targets", table(targets), "## Other figures", table(others)]
    return "\n\n".join([*parts, "## Measured on", setting]) + "\n"


def _warnings(run, results):
    if run.quick:
        yield "These figures come from --quick and measure nothing."
    if reused := [name for name, result in results.items() if result["peers_reused"]]:
        yield f"The peers' figures come from an earlier run in: {', '.join(reused)}."
    for row in (row for result in results.values() for row in result["rows"] if "error" in row):
        yield f"Failed: {row['title']}, {row['peer'] or 'h5store'}: {row['error']}"


def _cells(row):
    value, other, ratio = (chart.figure(row[key]) for key in ("value", "peer_value", "ratio"))
    result = "failed" if "error" in row else {True: "met", False: "MISSED", None: ""}[row["met"]]
    rest = row["peer"] or "", other, ratio and f"{ratio}x", row["target"] or "", result
    return row["title"], row["unit"], value, *rest


def _versions(names, **where):
    found = {
        name: next(iter(metadata.distributions(name=name, **where)), None) for name in names.split()
    }
    return ", ".join(f"{name} {d.version if d else 'missing'}" for name, d in found.items())


def _output(*command):
    try:
        return subprocess.run(
            command, cwd=peers.ROOT, capture_output=True, text=True
        ).stdout.strip()
    except FileNotFoundError:
        return ""
