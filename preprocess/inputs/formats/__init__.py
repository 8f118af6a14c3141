"""The readers of file formats. `registry.py` lists them."""
