"""Measure the given sections, or all, and report them together with earlier ones."""

import argparse
import compileall
import importlib
import shutil
import sys
import time
import traceback

from benchmarks import peers, publish, report
from benchmarks.measuring import Failure, Run

SECTIONS = (
    *("load", "workers", "cold", "resume", "shards", "mixture", "modelzoo", "memory", "disk"),
    *("prepare", "chat", "encoders", "scale", "large", "documents", "documents_scale", "tokens"),
    *("bucket", "styles", "chat_loading", "scan", "balance", "machines"),
)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    add("--quick", action="store_true", help="prove that it runs, on too little data to measure")
    add("--repeats", type=int, help="runs of each measurement (3, or 1 with --quick)")
    add("--reuse", action="store_true", help="measure only h5store; keep the peers' last figures")
    add("--rebuild", action="store_true", help="make the stores again, as a whole run does")
    add("--report", action="store_true", help="measure nothing; write the report again")
    add("--publish", action="store_true", help="put the figures in docs/ and benchmarks/results.md")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if options.publish and options.quick:
        parser.error("--quick measures nothing, so it cannot be published")

    run = Run(options.quick, options.repeats or (1 if options.quick else 3), options.reuse)
    chosen = [] if options.report else options.sections or SECTIONS
    if chosen:
        for folder in ("h5store", "preprocess", "loaders"):  # as pip does, and did for the peers
            compileall.compile_dir(peers.ROOT / folder, quiet=1)
        if set(chosen) - {"bucket", "balance", "machines"}:  # which have no peer
            peers.install()
        if options.rebuild or not options.sections:
            shutil.rmtree(run.folder / "stores", ignore_errors=True)
    for section in chosen:
        print(f"{section} ...", file=sys.stderr)
        run.reused, start, setting = False, time.perf_counter(), report.setting(run)
        try:
            rows = list(importlib.import_module(f"benchmarks.{section}").measure(run))
        except Exception as failure:  # the other sections may still run
            if not isinstance(failure, Failure):
                traceback.print_exc()
            rows = [report.row(section, "", None, error=str(failure))]
        report.save(run, section, rows, setting | {"seconds": round(time.perf_counter() - start)})
    failed = report.write(run, SECTIONS, shown=chosen or SECTIONS)
    if options.publish:
        publish.copy_figures(run.folder)
    shutil.rmtree(run.folder / "scratch", ignore_errors=True)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
