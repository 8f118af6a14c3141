"""Read a record's values by role, and account for every column that has none."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from h5store.errors import RecordError, UsageError
from h5store.preprocess.inputs.input import BadCell, Record, used_value
from h5store.preprocess.keys import KeyRules, folded, is_empty
from h5store.preprocess.records import cells, unused
from h5store.preprocess.records.builders import BUILDERS, Builder
from h5store.preprocess.records.cells import Place, Values
from h5store.preprocess.records.conversations import shows_images
from h5store.preprocess.records.examples import Dropped, UnclearKey
from h5store.preprocess.records.presets import TESTED_ROLES, Names, Preset, suits
from h5store.preprocess.records.pretokenized import MASK_ROLES
from h5store.preprocess.records.unused import Column, Doubt

# Several columns may have one of these roles at once. Its value is a dict, by column.
GATHERED = ("context", "options", "variable", "train", "skip")
_FOR_THE_TEMPLATE = ("tools", "functions", "documents", "variables")
# The roles that name a job. Any other follows from the settings, which name it too.
_IN_IDENTITY = {
    *("text", "pair", "label", "ids", "attention_mask", "prompt", "instruction", "input"),
    *("history", "completion", "messages", "chosen", "rejected", "system", "tools", "image"),
    *("loss_mask", "completion_mask", "assistant_masks", "verdict"),
}
_MOST_PLANS = 4096
_PLAIN_TYPES = (str, int)  # never null, and ready to use


class _Plan(NamedTuple):
    """How to read all records that have the same keys, so that names are judged only once."""

    single: list[tuple[str, str]]  # roles and keys, where only one column can have the role
    others: list[tuple[str, list[Place]]]
    spare: list[str]  # keys that only a record's values show to be used or not
    suspects: list[str]  # unused keys whose values must be judged
    notes: tuple[str, ...]  # on the unused columns that the first records lack
    splits: list[Place]  # unused columns that say which split a record is of


@dataclass(frozen=True)
class Columns:
    task: str
    preset: Preset
    names: Names
    by_role: dict[str, str]  # the column that has each role in the first records
    rules: KeyRules
    kept: frozenset[str] = frozenset()  # by --keep-columns, folded
    judges: bool = True  # an unused column may stop the run
    as_chat: bool = False  # plain text is to go through the chat template
    not_used: tuple[str, ...] = ()  # in the first records
    variables: frozenset[str] = frozenset()  # that the chat template reads
    sides: dict[str, str] = field(default_factory=dict)  # of the first records, by split column

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_plan"}

    @property
    def title(self) -> str:
        return self.preset.title

    @property
    def needed(self) -> tuple[str, ...]:
        return tuple(self.preset.needs)

    @cached_property
    def builder(self) -> Builder:
        return BUILDERS[self.task]

    @property
    def all_targets(self) -> bool:
        """Whether every token is a target, so that documents may be split and concatenated."""
        has_mask = "ids" in self.by_role and not self.by_role.keys().isdisjoint(MASK_ROLES)
        return self.builder.all_targets and not has_mask

    @property
    def identity(self) -> dict[str, str]:
        return {role: name for role, name in self.by_role.items() if role in _IN_IDENTITY}

    @property
    def is_plain_text(self) -> bool:
        return self.builder.all_targets and not self.is_tokenized

    @property
    def is_tokenized(self) -> bool:
        return "ids" in self.preset.needs

    @property
    def text_column(self) -> str | None:
        """The column that is all there is to a record, if the records are plain text."""
        return self.by_role["text"] if self.needed == ("text",) else None

    def are_chats(self, records: Sequence[Record]) -> bool:
        """Say whether these records need a chat template."""
        if self.as_chat or self.builder.always_chat:
            return True
        return self.builder.may_chat and any(
            map(cells.is_conversational, map(self.present, records))
        )

    def have_images(self, records: Sequence[Record]) -> bool:
        return any(shows_images(self.present(record), self.rules) for record in records)

    def present(self, record: Record) -> Values:
        """Return a record's values by role, and judge nothing."""
        try:
            values, _ = self._read(record, self._plan(tuple(record)))
            self._arrange(values)
        except RecordError:  # it is reported with its line when the record is prepared
            return {}
        return values

    def values(self, record: Record) -> Values:
        """Return a record's values by role. Raise if one is missing, or a column is in doubt."""
        values, doubts = self._judged(record)
        if doubts:
            message = unused.explain(doubts, self.rules, self.are_chats([record]))
            raise UnclearKey(message, "unclear key")
        if "train" in values or "skip" in values or "mask" in values:
            _apply_flags(values)
        return values

    def refuse_doubts(self, records: Sequence[Record], where: str) -> None:
        """Name at once all the unused columns that would stop the run in these records."""
        doubts = []
        for record in records:
            with suppress(RecordError):  # it is reported with its line when the record is prepared
                doubts += self._judged(record)[1]
        if doubts:
            message = unused.explain(doubts, self.rules, self.are_chats(records))
            raise UsageError(f"{where}: {message}")

    def plain_notes(self, record: Record) -> tuple[str, ...] | None:
        """Return the notes on a record of plain text, or None if its values need a look."""
        plan = self._plan(tuple(record))
        is_mixed_in = plan.splits and self._mixed_split(record, plan)
        return None if plan.suspects or plan.others or is_mixed_in else plan.notes

    def left_out(self, record: Record) -> list[str]:
        """Return the names of the columns, or of the parts of columns, that are not used."""
        plan = self._plan(tuple(record))
        try:
            _, read = self._read(record, plan)
        except RecordError:
            return []
        used_keys = {key for _, key in plan.single}
        names = []
        for key, value in record.items():
            if key in plan.spare:
                names += [name for name, _ in self._unread(key, value, read)]
            elif key not in used_keys and folded(key) not in self.kept:
                names.append(str(key))
        return names

    @cached_property
    def _plan(self) -> Callable[[tuple[str, ...]], _Plan]:
        return lru_cache(_MOST_PLANS)(self._make_plan)

    def _make_plan(self, keys: tuple[str, ...]) -> _Plan:
        single, others = [], []
        for role, choices in self.names.items():
            options = [place for name in choices for place in cells.places(keys, name)]
            is_simple = role not in GATHERED and role not in _FOR_THE_TEMPLATE
            is_simple = is_simple and not any(self._is_untested(role, one) for one in options)
            if is_simple and len(options) == 1 and not options[0].path:
                single.append((role, options[0].key))
            elif options:
                others.append((role, options))
        used = {key for _, key in single}
        spare = {place.key for _, options in others for place in options} - used
        # What is kept or ignored of an object is accounted for, and the rest is judged key by key.
        for name in self._accounted_paths:
            spare |= {place.key for place in cells.places(keys, name) if place.path} - used
        suspects = []
        notes: list[str] = []
        for key in keys:
            if key not in used and key not in spare and folded(key) not in self.kept:
                notes += self._notes(str(key))
                if key in self.variables or not unused.is_metadata(str(key), self.task):
                    suspects.append(key)
        named = dict.fromkeys([*self.sides, *(folded(key) for key in keys if key not in used)])
        splits = [at for name in filter(self._is_split, named) for at in cells.places(keys, name)]
        in_order = [key for key in keys if key in spare]
        return _Plan(single, others, in_order, suspects, tuple(notes), splits)

    def _is_split(self, name: str) -> bool:
        """Say whether a column names splits, and the user has not said what becomes of it."""
        settled = self.kept | self.rules.ignored | set(map(folded, self.by_role.values()))
        return unused.names_a_split(name) and settled.isdisjoint([name, *name.split(".")])

    def _mixed_split(self, record: Record, plan: _Plan) -> UnclearKey | None:
        """Notice a held-out record among those for training, or the reverse."""
        for place in plan.splits:
            cell, name = record[place.key], place.name
            value = cells.value_at(cell, place.path) if place.path else cell
            side = unused.side_of(value) if isinstance(value, str) else ""
            if side and side != self.sides.get(folded(name), "training"):
                return UnclearKey(
                    f"its {name} is {value!r:.40}, so training and held-out records would be "
                    f"mixed. Pass --keep-columns {name}, and choose a split with `where` when you "
                    f"load. To mix them, pass --ignore-keys {name}",
                    "unclear key",
                )
        return None

    @cached_property
    def _accounted_paths(self) -> frozenset[str]:
        """The kept and ignored names that reach into an object."""
        return frozenset(name for name in self.kept | self.rules.ignored if "." in name)

    def _is_untested(self, role: str, place: Place) -> bool:
        """Say whether only its value can show that a column has a role, as the first had none."""
        if role not in TESTED_ROLES or role not in self.preset.takes:
            return False
        name = folded(place.name)
        return name != folded(self.by_role.get(role)) and name not in self.rules.meanings

    def _notes(self, name: str) -> tuple[str, ...]:
        if name in self.not_used:
            return ()
        name = re.sub(r"\d+", "N", name)  # or numbered keys would fill the summary
        return (f"the column {name:.80} was not used",)

    def _read(self, record: Record, plan: _Plan) -> tuple[Values, set[str]]:
        """Return the values by role, and the names that were read of the plan's spare keys."""
        values: Values = {}
        read: set[str] = set()
        for role, key in plan.single:
            value = record[key]
            if type(value) in _PLAIN_TYPES:
                values[role] = value
            elif not cells.is_null(value):
                values[role] = _usable(role, value)
        for role, options in plan.others:
            for place in options:
                value = record[place.key]
                if place.path:
                    value = cells.value_at(value, place.path)
                if cells.is_null(value):
                    continue
                value = _usable(role, value)
                if self._is_untested(role, place) and not suits(role, folded(place.name), value):
                    continue
                read.add(folded(place.name) if place.path else place.key)
                if role not in GATHERED:
                    values[role] = value
                    break
                if not is_empty(value):
                    values.setdefault(role, {})[place.name] = value
        return values, read

    def _arrange(self, values: Values) -> None:
        if self.preset.unpack and "replies" in values:
            values |= self.preset.unpack(values.pop("replies"))
        if self.builder.may_chat and "messages" not in values:
            cells.parse_turns(values)
        if self.as_chat or self.builder.always_chat:
            values["as_chat"] = True

    def _spare(
        self, record: Record, plan: _Plan, values: Values, read: set[str]
    ) -> list[tuple[str, object]]:
        if not plan.spare:
            return []
        spare = []
        is_chat = self.builder.may_chat and cells.is_conversational(values)
        if not is_chat:  # no template will show them
            for role in values.keys() & _FOR_THE_TEMPLATE:
                spare.append((self.by_role.get(role, self.names[role][0]), values.pop(role)))
            spare = [(name, value) for name, value in sorted(spare) if name not in self.kept]
        for key in plan.spare:
            if key not in read:
                spare += self._unread(key, record[key], read)
        return [(name, value) for name, value in spare if not is_empty(value)]

    def _unread(self, key: str, value: object, read: set[str]) -> list[tuple[str, object]]:
        if key in read or value is None or folded(key) in self.kept:
            return []
        paths = {path for path in read if str(path).startswith(folded(key) + ".")}
        return list(cells.unread(str(key), value, paths | self._accounted_paths))

    def _judged(self, record: Record) -> tuple[Values, list[Doubt]]:
        plan = self._plan(tuple(record))
        values, read = self._read(record, plan)
        self._require(values, record)
        self._arrange(values)
        notes, judged = plan.notes, [(str(key), record[key]) for key in plan.suspects]
        for name, value in self._spare(record, plan, values, read):
            notes += self._notes(name)
            judged.append((name, value))
        if plan.splits and self.judges and (error := self._mixed_split(record, plan)):
            raise error
        doubts: list[Doubt] = []
        for name, value in judged if self.judges else ():
            if name in self.variables and folded(name) not in self.rules.ignored:
                if not is_empty(value):
                    doubts.append(Doubt(name, "a variable of the chat template", "variable"))
            elif not unused.is_simple(name, value):
                column = Column(name, cells.from_json_text(value), values, self.task)
                doubts += unused.doubts_about(column, self.rules)
        if notes:
            values["notes"] = notes
        return values, doubts

    def _require(self, values: Values, record: Record) -> None:
        if "image" in values and len(self.names["image"]) > 1:
            other = cells.value_at(record, self.names["image"][-1])
            is_same = other is values["image"] or not other or values["image"] in (other, [other])
            if not is_same:
                raise RecordError("it has both image and images", "tags and images differ")
        missing = [role for role in self.preset.needs if role not in values]
        # What the first records have, no other may lack, or too much would become a target.
        if "ids" in values and self.builder.all_targets:
            if values.keys().isdisjoint((*MASK_ROLES, "train", "skip")):
                missing += [role for role in MASK_ROLES if role in self.by_role]
        elif "chosen" in values and "prompt" in self.by_role:
            has_prompt = "prompt" in values or cells.holds_turns(values["chosen"])
            if not has_prompt:
                missing.append("prompt")
        if missing:
            name = self.by_role[missing[0]]
            if any(not place.path for place in cells.places(record, name)):
                raise RecordError(f"{name} is null", "null value")
            columns = ", ".join(map(str, record)) or "none"
            raise RecordError(f"no column {name!r} (it has: {columns:.300})", "missing column")

    def __str__(self) -> str:
        shown = [
            name if name == role else f"{name} as {role}" for role, name in self.by_role.items()
        ]
        left_out = f"; not used: {', '.join(self.not_used):.500}" if self.not_used else ""
        return f"{self.title} (columns: {', '.join(shown)}{left_out})"


def _usable(role: str, value: object) -> object:
    return value if role == "image" and not isinstance(value, BadCell) else used_value(value)


def _apply_flags(values: Values) -> None:
    """Drop a record that one flag leaves out. Join lists of flags into the role `mask`."""
    marks = [(name, value, True) for name, value in values.pop("train", {}).items()]
    marks += [(name, value, False) for name, value in values.pop("skip", {}).items()]
    if not is_empty(values.get("mask")):
        marks.append(("loss mask", values["mask"], True))
    values.pop("mask", None)
    for name, value, trains in marks:
        flag = cells.verdict_of(value)
        if flag is not None:
            if flag != trains:
                raise Dropped(f"its {name} is {value}", "marked as not for training")
            continue
        flags = cells.flags_of(value)
        if flags is None or not ("messages" in values or "ids" in values):
            message = f"its {name} must be true, false, 1 or 0, not {value!r:.60}"
            if "messages" in values or "ids" in values:
                message += ", or else a list of those"
            raise RecordError(message, "bad mask")
        earlier = values.get("mask", [True] * len(flags))
        if len(earlier) != len(flags):
            raise RecordError("its masks differ in length", "bad mask")
        values["mask"] = [a and b == trains for a, b in zip(earlier, flags, strict=True)]
