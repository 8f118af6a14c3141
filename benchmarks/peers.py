"""The peers' own venv."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "benchmarks"
PYTHON = BUILD / "peers" / "bin" / "python"

# LitData and Mosaic ask for torchvision, which does not import beside every torch, and Mosaic for
# cloud clients and an old transformers. They use none of that here, so they get what they import.
_INSTALLS = (
    "torch transformers h5py orjson",
    "megatron-core",
    "grain",
    "datasets torchdata",
    "datatrove",
    "boto3 lightning-utilities obstore tifffile",
    "Brotli catalogue Pillow python-snappy zstd",
    "--no-deps litdata mosaicml-streaming",
)


def install():
    """Install what is missing. A peer that does not install fails its own measurements only."""
    if not PYTHON.exists():
        subprocess.run([sys.executable, "-m", "venv", PYTHON.parent.parent], check=True)
    record = PYTHON.parent.parent / "installed.txt"
    record.touch()
    for names in _INSTALLS:
        if names in record.read_text().splitlines():
            continue
        print(f"installing {names}", file=sys.stderr)
        pip = [PYTHON, "-m", "pip", "install", "--quiet", "-c", ROOT / "constraints.txt"]
        try:
            subprocess.run([*pip, *names.split()], check=True, timeout=900)
            record.write_text(f"{record.read_text()}{names}\n")
        except subprocess.SubprocessError as error:
            print(error, file=sys.stderr)
