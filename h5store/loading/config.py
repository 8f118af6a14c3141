"""The file that describes a run: its sources and its stages. It is also the file's JSON schema."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from h5store.core.schema import Json
from h5store.errors import Error, UsageError
from h5store.order.timeline import LAST
from h5store.packing.fit import LONGEST_ROW, Overlong, Packing
from h5store.storage.folder import Location
from h5store.urls import is_url
from h5store.validation import explain, read_yaml, suggest

Key = tuple[str | int, ...]  # a place in the file, such as ("stages", 1, "weights")

DURATIONS = ("tokens", "steps", "epochs")
_COUNT = r"^([0-9][0-9_]*(?:\.[0-9]*)?(?:[eE]\+?[0-9]{1,2})?) ?([kKMBT]?)$"
_POWERS = {"": 0, "k": 3, "K": 3, "M": 6, "B": 9, "T": 12}


def _count(value: object) -> object:
    """Read 1B and 1e9, both of which YAML takes for text."""
    if not isinstance(value, str | bool):
        return value
    written = re.match(_COUNT, str(value))
    if not written:
        raise ValueError("give a number, such as 1_000_000_000, 1e9 or 1B")
    return Decimal(written[1].replace("_", "")).scaleb(_POWERS[written[2]])


def _listed(value: object) -> object:
    given = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(one) if isinstance(one, os.PathLike) else one for one in given]


_TEXT = {"type": "string"}
Count = Annotated[
    int,
    Field(gt=0, le=LAST),
    BeforeValidator(_count),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, _TEXT | {"pattern": _COUNT}]}),
]
Paths = Annotated[
    list[str],
    Field(min_length=1),
    BeforeValidator(_listed),
    WithJsonSchema({"anyOf": [_TEXT, {"type": "array", "items": _TEXT}]}),
]
Size = Annotated[int, Field(gt=0, le=LONGEST_ROW, strict=True)]
Passes = Annotated[float, Field(gt=0, le=100_000)]


class _Model(BaseModel, extra="forbid", use_attribute_docstrings=True):
    pass


class SourceConfig(_Model):
    """A store's documents. The keys after `without` are the arguments of HDF5Dataset."""

    path: Paths
    """A store, or several that are read as one."""
    where: str | None = None
    """Keep the documents that match, as in "score >= 3"."""
    unique: bool = False
    """Keep the first of each set of equal documents."""
    difference: Paths | None = None
    """Leave out the documents of these stores."""
    decontaminate: Paths | None = None
    """Leave out the documents that hold an item of these files."""
    without: str | list[tuple[str, int]] | None = None
    """Blank documents where they lie, by an expression or by [file, line]."""
    style: Literal["hf", "shifted", "mlm"] = "hf"
    isolate_documents: bool | None = None
    with_index: bool = False
    varlen: bool = False
    columns: list[str] | None = None
    keep_last_target: bool = False
    mlm_probability: float = 0.15
    image_processor: str | Literal[False] | None = None
    image_transforms: list[Json] | None = None
    image_dir: str | None = None
    blank_image: bool = False
    image_token_id: int | None = None
    features: list[str] | None = None
    tokenizer: str | None = None
    cache_dir: str | None = None
    cache_size: int | str = "50GB"
    storage_options: Json | None = None


class StageConfig(_Model):
    """It lasts for `tokens`, `steps` or `epochs`, and inherits what it does not say."""

    tokens: Count | None = None
    """Without padding, and rounded up to a whole step."""
    steps: Count | None = None
    epochs: Passes | None = None
    """As many samples as so many passes over the stage's sources."""
    global_batch_size: Size | None = None
    """The samples in one step, over all ranks."""
    seq_len: Size | None = None
    """The length of a row. With none, documents are not packed."""
    packing: Packing | None = None
    overlong: Overlong | None = None
    target_seq_len: Size | None = None
    weights: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] | None = None
    """Each source's share of the tokens. One that is not named has none. By default, by size."""

    @model_validator(mode="after")
    def _lasts_one_way(self) -> Self:
        if sum(getattr(self, name) is not None for name in DURATIONS) > 1:
            raise ValueError("give only one of tokens, steps and epochs")
        return self


class RunConfig(_Model, title="h5store run"):
    """The data of a training run. Paths are relative to this file."""

    sources: Annotated[dict[str, SourceConfig], Field(min_length=1)]
    stages: Annotated[list[StageConfig], Field(min_length=1)]
    seed: int = 0
    shuffle: bool = True
    shuffle_window: Size | None = None
    """Shuffle within this many shards at a time, so that they can be fetched whole."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of each source's documents that is never trained on. It goes by their content."""
    max_epochs: Passes | dict[str, Passes] | None = None
    """The most passes over any source, or over each by its name."""
    allow_repeats: bool = False
    """Let a source that is added on a resume hold documents that another source gives."""

    _file: str = PrivateAttr("")
    _lines: dict[Key, int] = PrivateAttr(default_factory=dict)

    @staticmethod
    def read(given: Location | Mapping[str, Any]) -> "RunConfig":
        """Check a dict or a YAML file, as far as that can be done without its stores."""
        if not isinstance(given, Mapping | str | os.PathLike):
            raise UsageError(f"A run is a dict or the path of a YAML file, not {given!r:.60}.")
        file = "" if isinstance(given, Mapping) else os.path.expanduser(given)
        lines: dict[Key, int] = {}
        visit = partial(_note_keys, lines)
        values = given if isinstance(given, Mapping) else read_yaml(file, visit=visit)
        try:
            config = RunConfig.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]["loc"]
            inner = SourceConfig if first[:1] == ("sources",) else StageConfig
            problems = explain(error, (inner if len(first) > 1 else RunConfig).model_fields)
            raise UsageError(f"{_place(file, lines, first)}: {problems.rstrip('.')}.") from None
        config._file, config._lines = file, lines
        config._check_names()
        return config

    def filled_stages(self) -> Iterator[StageConfig]:
        """Yield each stage with what it inherits."""
        filled = StageConfig()
        for number, stage in enumerate(self.stages):
            said = {name: getattr(stage, name) for name in stage.model_fields_set}
            if said.keys() & DURATIONS:
                said = dict.fromkeys(DURATIONS) | said
            filled = filled.model_copy(update=said)
            with self.at("stages", number):
                if not filled.global_batch_size:
                    raise UsageError("Give its global_batch_size.")
                if not (filled.tokens or filled.steps or filled.epochs):
                    raise UsageError("Say how long it lasts, in tokens, steps or epochs.")
                if filled.weights is not None and not any(filled.weights.values()):
                    raise UsageError("Some source needs a weight above 0.")
                if not filled.seq_len and (stage.packing or stage.overlong or stage.target_seq_len):
                    raise UsageError("Give its seq_len. Without one, documents are not packed.")
            yield filled

    def located(self, path: str) -> str:
        if is_url(path):
            return path
        return os.path.join(os.path.dirname(self._file), os.path.expanduser(path))

    @contextmanager
    def at(self, *key: str | int) -> Iterator[None]:
        """Within this, an error names a key and its line."""
        try:
            yield
        except Error as error:
            place = _place(self._file, self._lines, key)
            raise type(error)(f"{place}: {'.'.join(map(str, key))}: {error}") from None

    def _check_names(self) -> None:
        named: dict[Key, object] = {("max_epochs",): self.max_epochs}
        named |= {("stages", n, "weights"): stage.weights for n, stage in enumerate(self.stages)}
        for key, by_name in named.items():
            for name in by_name if isinstance(by_name, dict) else ():
                with self.at(*key, name):
                    if name not in self.sources:
                        raise UsageError(f"There is no such source{suggest(name, self.sources)}.")
        weighted = [stage.weights or self.sources for stage in self.filled_stages()]
        for name in self.sources:
            with self.at("sources", name):
                if not any(name in weights for weights in weighted):
                    raise UsageError("No stage gives it a weight. Give it one, even if that is 0.")


def _place(file: str, lines: Mapping[Key, int], key: Key) -> str:
    """Name the line of a key, or of the nearest one that holds it."""
    known = [lines[key[:depth]] for depth in range(len(key) + 1) if key[:depth] in lines]
    return f"{file}, line {known[-1]}" if known else file or "The run"


def _note_keys(lines: dict[Key, int], root: yaml.Node | None) -> None:
    """Note each key's line, and keep names and paths as they are typed.

    YAML would take 2024_10 for a number and `no` for false, and keep the last of repeated keys.
    """
    waiting: list[tuple[Key, yaml.Node | None]] = [((), root)]
    visited = set()  # an alias is its anchor's node again
    for key, node in waiting:
        if node and key[2:3] in [("path",), ("difference",), ("decontaminate",)]:
            _as_text(node)
        if id(node) in visited or not isinstance(node, yaml.CollectionNode):
            continue
        visited.add(id(node))
        for number, entry in enumerate(node.value):
            name, value = entry if isinstance(node, yaml.MappingNode) else (entry, entry)
            inner = (*key, number if name is value else _as_text(name))
            if inner in lines:
                raise ValueError(f"line {name.start_mark.line + 1}: {name.value} is repeated.")
            lines[inner] = name.start_mark.line + 1
            waiting.append((inner, value))


def _as_text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        return ""
    if node.tag.endswith((":int", ":float", ":bool", ":timestamp")):
        node.tag = yaml.resolver.BaseResolver.DEFAULT_SCALAR_TAG
    return str(node.value)
