"""Find a job's classes: as the user names them, as the inputs declare them, or by a first pass."""

from collections.abc import Sequence

from h5store.errors import UsageError
from h5store.preprocess.records import classes
from h5store.preprocess.records.classes import Classes
from h5store.preprocess.records.columns import Columns
from h5store.preprocess.records.record_fn import RecordFn, all_records, read_once
from h5store.preprocess.settings import Settings
from h5store.preprocess.sources import Input


def find_classes(
    settings: Settings, columns: Columns, inputs: Sequence[Input], record_fn: RecordFn | None
) -> Classes:
    if "label" not in columns.needed:
        return Classes(columns.builder.class_names)
    declared = None if record_fn else classes.declared(inputs, columns.by_role["label"])
    names = settings.class_names
    if names and declared and set(declared.names) == set(names):  # the same, perhaps reordered
        return Classes(names, declared.names)
    if names:
        return Classes(names, names if declared else ())
    if declared:
        return declared
    if read_once(inputs):
        raise UsageError("A generator cannot be searched for its classes first. Pass class_names.")
    records = all_records(inputs, record_fn)
    return classes.collected(columns.present(record).get("label") for _, _, record in records)
