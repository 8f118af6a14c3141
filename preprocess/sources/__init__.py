"""Turn files and data sets into records, in tasks that depend only on the inputs and options."""

from h5store.preprocess.sources.finding import find_inputs
from h5store.preprocess.sources.hugging_face import is_dataset
from h5store.preprocess.sources.inputs import Input, Notice
from h5store.preprocess.sources.options import ReadOptions
from h5store.preprocess.sources.planner import Piece, plan
from h5store.preprocess.sources.reading import peek, records, report

__all__ = [
    "Input",
    "Notice",
    "Piece",
    "ReadOptions",
    "find_inputs",
    "is_dataset",
    "peek",
    "plan",
    "records",
    "report",
]
