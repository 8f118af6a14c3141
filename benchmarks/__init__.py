"""h5store against its peers. Run `python -m benchmarks --help`; see docs/benchmarks.md.

The peers' venv imports these modules too, and preparation is timed with its imports. So each
library is imported in the function that uses it.
"""
