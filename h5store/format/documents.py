"""Rows as format 1 stores them."""

from collections.abc import Sequence

import numpy as np

from h5store.format.layouts import layout_of
from h5store.format.runs import pad_runs
from h5store.format.samples import Samples
from h5store.format.schema import Records, Schema
from h5store.format.tokens import FLAG_OF, Tokens
from h5store.hashing import Indices

Documents = Samples


def to_records(schema: Schema, filled: Sequence[Tokens], labels: Indices | None) -> Records:
    """Make records of token sequences that are one row each."""
    records, layout = np.zeros(len(filled[0].lengths), schema.dtype), layout_of(schema)
    for prefix, (ids, flags, lengths) in zip(layout.prefixes, filled, strict=True):
        stored = records[f"{prefix}input_ids"]
        stored[:] = pad_runs(ids, lengths, stored.shape[1], schema.pad_id, dtype=stored.dtype)
        records[f"{prefix}length"] = lengths
        flags = pad_runs(flags, lengths, stored.shape[1], 0)
        for name, flag in FLAG_OF.items():
            if prefix + name in (records.dtype.names or ()):
                records[prefix + name] = np.packbits(flags & flag, -1)
    if layout.labelled and labels is not None:
        records["label"] = labels
    return records
