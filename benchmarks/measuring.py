"""Run each measurement in its own process, in turns, and keep the data that they need."""

import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time

from benchmarks import peers, system

_PATIENCE = 45  # seconds of measuring after which a peer is not repeated
_TIMEOUT = 1800
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # as torchrun sets it
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Failure(Exception):
    """A measurement did not run, or gave the wrong data."""


def is_ours(name):
    return name.startswith("h5store")


class Run:
    def __init__(self, quick, repeats, reuse):
        self.quick, self.repeats, self.reuse = quick, repeats, reuse
        self.folder = peers.BUILD / ("quick" if quick else "full")
        self.reused = False
        for name in ("logs", "results"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)

    def made(self, name, make):
        """Return a folder that `make(folder)` filled, now or in an earlier run."""
        folder = self.folder / name
        done = folder.with_name(f"{folder.name}.done")
        if not (done.exists() and folder.exists()):
            print(f"  making {name}", file=sys.stderr)
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            make(folder)
            done.touch()
        return folder

    def scratch(self, name):
        """Return a path with nothing at it, for output that is not kept."""
        path = self.folder / "scratch" / name
        shutil.rmtree(path, ignore_errors=True)
        path.parent.mkdir(exist_ok=True)
        return path

    def process(self, who, *arguments):
        """Run Python as `who`. Return its seconds, and the peak MB of its largest process."""
        log = self.folder / "logs" / f"{who.replace(' ', '')}.log"
        command = [sys.executable if is_ours(who) else peers.PYTHON, *map(str, arguments)]
        os.sync()  # so that no earlier output is written back during this timing
        with log.open("w") as output:
            start = time.perf_counter()
            child = subprocess.Popen(
                command,
                cwd=peers.ROOT,
                env=os.environ | _ENVIRONMENT | {"H5STORE_CACHE": str(self.scratch("answers"))},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                with system.Peak(lambda: system.largest_process(child.pid), 0.05) as peak:
                    system.wait(child, _TIMEOUT)
                    seconds = time.perf_counter() - start
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # with any workers that it left
        if child.wait():
            lines = log.read_text(errors="replace").strip().splitlines() or [""]
            last = next((line for line in reversed(lines) if "Error" in line), lines[-1])
            kept = log.replace(log.with_suffix(".failed"))
            raise Failure(f"exit {child.returncode}: {last[:200]} (see logs/{kept.name})")
        return {"process_seconds": seconds, "process_mb": peak.value}

    def call(self, who, function, *arguments):
        """Call a function in a new process. Return the dict that it gave, and `process`'s."""
        result = self.scratch("result.json")
        given = function.__module__, function.__name__, json.dumps(arguments, default=str), result
        usage = self.process(who, "-m", "benchmarks.child", *given)
        return usage | (json.loads(result.read_text()) or {})

    def compare(self, title, names, measure, repeats=None):
        """Take `measure(name)` in turns. Return each name's medians, or its "error"."""
        saved = self.folder / "results" / f"{title}.runs"
        earlier = json.loads(saved.read_text()) if self.reuse and saved.exists() else {}
        kept = {name: runs for name, runs in earlier.items() if runs and not is_ours(name)}
        self.reused |= bool(kept)
        runs, errors = {name: kept.get(name, []) for name in names}, {}
        for _ in range(repeats or self.repeats):
            for name in names:
                spent = sum(found["process_seconds"] for found in runs[name])
                if name in kept or name in errors or (spent > _PATIENCE and not is_ours(name)):
                    continue
                try:
                    runs[name].append(measure(name))
                except Failure as failure:
                    if is_ours(name):
                        raise
                    errors[name], runs[name] = str(failure), []
        saved.write_text(json.dumps(runs, indent=1))
        return {n: {"error": errors[n]} if n in errors else _medians(runs[n]) for n in names}


def _medians(runs):
    columns = {key: [found[key] for found in runs] for key in runs[0]}
    medians = {
        k: v[-1] if isinstance(v[0], str) else statistics.median(v) for k, v in columns.items()
    }
    return medians | {"runs": columns}
