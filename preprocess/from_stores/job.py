"""A job that reads stores, and tokenizes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from h5store.display.text import counted
from h5store.errors import DataError, UsageError
from h5store.format.columns import Column, unify_columns
from h5store.format.conditions import Condition
from h5store.format.schema import ColumnInfo, Schema
from h5store.hashing import digest
from h5store.interop.token_files.store import TokenFileStore
from h5store.packing.rules import rules_of
from h5store.preprocess.from_stores import inputs as store_inputs
from h5store.preprocess.jobs.base import BaseJob, deciding_settings, fit_of, fitted_schema, with_fit
from h5store.preprocess.settings import Settings, flag
from h5store.source import Source
from h5store.validation import suggest
from h5store.views.joined import record_differences

_FOR_STORES = {
    *("where", "shuffle", "splits", "keep_columns", "compress", "workers", "on_error"),
    *("seq_len", "packing", "overlong", "target_seq_len", "compact", "tokenizer"),
}
_LINES_IN_A_ROW_STORE = 2**32  # a shard of rows keeps lines in 32 bits


@dataclass(frozen=True)
class StoreJob(BaseJob):
    columns: dict[str, ColumnInfo]  # all that are kept, or that the condition needs
    kept: tuple[str, ...]
    left_out: tuple[str, ...]  # columns that rows cannot hold
    condition: Condition | None
    described: str  # the inputs, for messages

    @property
    def recognised(self) -> str:
        return f"the documents of {self.described}"


def make_store_job(settings: Settings, stores: Sequence[Source]) -> StoreJob:
    schema = _common_schema(stores)
    _refuse_settings(settings, stores, schema)
    fit = fit_of(settings, schema.layout, rules_of(schema))
    settings = with_fit(settings, fit)
    names = list(dict.fromkeys(name for store in stores for name in store.columns))
    kept = tuple(names) if settings.keep_columns is None else settings.keep_columns
    left_out: tuple[str, ...] = ()
    if settings.seq_len is not None:
        kept, left_out = (), kept
    condition = None if settings.where is None else Condition(settings.where)
    needed = [*kept, *(condition.names if condition else ())]
    columns = {name: _column_info(name, stores, names) for name in needed}
    if condition:  # an expression that compares the wrong types fails before any task starts
        nothing = np.zeros(0, np.int64)
        condition.evaluate(lambda name: _no_values(columns[name]), lambda: nothing)
    identity = deciding_settings(settings) | {
        "tokenizer": schema.tokenizer and schema.tokenizer.fingerprint,
        "input_store": digest([store_inputs.content_digest(store) for store in stores]),
    }
    are_token_files = all(isinstance(store, TokenFileStore) for store in stores)
    return StoreJob(
        settings=settings,
        schema=fitted_schema(settings, schema, fit),
        fit=fit,
        identity=identity,
        columns=columns,
        kept=kept,
        left_out=left_out,
        condition=condition,
        described=counted(len(stores), "token file" if are_token_files else "store"),
    )


def _common_schema(stores: Sequence[Source]) -> Schema:
    first = store_inputs.document_schema(stores[0])
    for store in stores[1:]:
        differences = record_differences(first, store_inputs.document_schema(store))
        if differences:
            raise UsageError(
                f"{stores[0].path} and {store.path} cannot be one store: {'; '.join(differences)}. "
                "Prepare each alone, and load them as a Mixture."
            )
    return first


def _refuse_settings(settings: Settings, stores: Sequence[Source], schema: Schema) -> None:
    path = stores[0].path
    for name in settings.model_dump(exclude_defaults=True).keys() - _FOR_STORES:
        raise UsageError(f"{flag(name)} is for records, and {path} is a store. Leave it out.")
    own = schema.tokenizer.name if schema.tokenizer else None
    if settings.tokenizer not in ("", own):
        raise UsageError(
            f"{path} is a store, whose ids are not made again, so leave --tokenizer out. For "
            "another tokenizer, prepare its source files."
        )
    if settings.seq_len is None:
        return
    if schema.tokenizer is None:
        raise UsageError(
            f"Rows need a pad id, and {path} names no tokenizer. Import its files with --tokenizer."
        )
    lines = sum(file.lines for store in stores for file in store_inputs.origin_files(store))
    if lines >= _LINES_IN_A_ROW_STORE:
        raise UsageError(
            f"The stores came from {lines:,} lines, which is more than one store of rows can "
            "name as origins. Leave --seq-len out, and pack the documents when loading."
        )


def _column_info(name: str, stores: Sequence[Source], names: list[str]) -> ColumnInfo:
    holders = [store for store in stores if name in store.columns]
    if not holders:
        raise UsageError(
            f"{stores[0].path} has no column {name!r}{suggest(name, names)}. Its columns are: "
            f"{', '.join(names) or 'none'}."
        )
    info = holders[0].columns[name]
    for store in holders[1:]:
        try:
            [info] = unify_columns([info, store.columns[name]])
        except DataError as error:
            raise DataError(f"{store.path} differs from the stores before it. {error}") from None
    return info


def _no_values(info: ColumnInfo) -> tuple[ColumnInfo, Column]:
    column = Column.nulls(info, 0)
    return info, column.encoded() if info.kind == "string" else column
