"""Whether a saved stream can go on as the one that a loader was built with."""

from dataclasses import replace

from h5store.order.state import Snapshot
from h5store.order.stream import Schedule, Source, Stream, staged
from h5store.order.timeline import StepRange, Timeline

_NO_DATA = Source("", 0, "")


def resumed(
    declared: Stream, saved: Stream, step: StepRange, allow_change: bool, by_size: dict[str, int]
) -> tuple[Stream, list[str]]:
    """Return the declared stream as the sequel of a saved one, and every way in which it is not.

    `by_size` has each source's samples in an epoch, where the weights follow from those.
    """
    saved, position = _named_like(declared, saved), step.start
    differences = _order_differences(declared, saved)
    if ("" in saved.sources) != ("" in declared.sources):
        change = "a mixture, and is now one dataset (a Mixture may have a single source)"
        if "" in saved.sources:
            change = f"one dataset of {saved.sources['']}, and is now a mixture without it"
        return declared, [*differences, f"the data was {change}"]

    sources = dict(saved.sources)
    for name, source in declared.sources.items():
        differences += _source_differences(name, declared, saved)
        sources[name] = replace(source, salt=saved.sources.get(name, source).salt)
    retired = {name: calls for name, calls in saved.without.items() if name not in declared.sources}
    removed = tuple(sorted({*saved.removed, *declared.removed}))
    sequel = replace(declared, sources=sources, without=retired | declared.without, removed=removed)
    if declared.length_groups and saved.length_groups:
        sequel = replace(sequel, length_groups=saved.length_groups)

    old, new = saved.schedule_from(position), declared.schedule_from(position)
    if old == new or (by_size and saved.stages[-1].weights == new[position]):
        return replace(sequel, stages=saved.stages), differences
    change = f"the weights were {_shown(old)}, and are now {_shown(new)}"
    if saved.length_groups:
        differences.append(f"{change} (under group_by_length they cannot change)")
    elif not allow_change:
        differences.append(f"{change} (if that is meant, build the Mixture with allow_change=True)")
    entry = declared.stage_at(position).position
    is_new = all(stage.position != entry for stage in saved.stages)
    if entry < position and is_new and old[position] != new[position]:
        differences.append(
            f"the schedule has a new entry at {entry:,}, and the run is at {position:,} already "
            "(give it that position or a later one)"
        )
    if by_size:
        new = _by_what_remains(saved, step, by_size, new[position])
    past = tuple(stage for stage in saved.stages if stage.position < position)
    return replace(sequel, stages=staged(new, past)), differences


def replanned(declared: Stream, timeline: Timeline, run: Snapshot) -> tuple[Snapshot, list[str]]:
    """Return a saved run under a file's stream and timeline, and how their pasts differ."""
    saved, past, step = run
    position, differences = past.at(step).start, []
    borders = {segment.step for one in (past, timeline) for segment in one.segments}
    for at in sorted(border for border in borders | {step - 1} if 0 <= border < step):
        was, now = (one.at(at).stop - one.at(at).start for one in (past, timeline))
        if timeline.at(at).epoch:
            differences = [
                f"the run has made {step:,} steps, and now has {timeline.first_step(1):,}"
            ]
        elif was != now:
            differences = [f"step {at:,} had {was:,} samples, and now has {now:,}"]
            break
    old, new = (
        {stage.position: stage.weights for stage in one.stages if stage.position < position}
        for one in (saved, declared)
    )
    if old != new:
        differences.append(f"the weights so far were {_shown(old)}, and are now {_shown(new)}")
    draws = saved.draws_at(position)
    kept = {
        name: source
        for name, source in saved.sources.items()
        if draws[name] or source.same_data(declared.sources.get(name, _NO_DATA))
    }
    lasting = replace(saved, sources=kept, without={}, stages=declared.stages)
    stream, more = resumed(declared, lasting, past.at(step), True, {})
    return Snapshot(stream, past.with_config(step, timeline), step), more + differences


def _by_what_remains(
    saved: Stream, step: StepRange, by_size: dict[str, int], shares: dict[str, float]
) -> Schedule:
    """Return weights under which every source ends its epoch at once, and then those by size."""
    before, now = saved.draws_at(step.epoch_start), saved.draws_at(step.start)
    remaining = {}
    for name in shares:
        left, begun = -now.get(name, 0) % by_size[name], now.get(name) != before.get(name)
        remaining[name] = left if begun or left else by_size[name]
    total = sum(remaining.values())
    if all(left == by_size[name] for name, left in remaining.items()) or not total:
        return {step.start: shares}
    until_then = {name: left / total for name, left in remaining.items() if left}
    return {step.start: until_then, step.start + total: shares}


def _named_like(declared: Stream, saved: Stream) -> Stream:
    """Name a saved plain dataset as a mixture does, so that new data can join its run."""
    plain = saved.sources.get("")
    for name, source in declared.sources.items():
        if plain and source.same_data(plain):
            return replace(
                saved,
                sources={name: plain},
                stages=staged({0: {name: 1.0}}),
                without={name: saved.without[""]} if saved.without else {},
            )
    return saved


def _order_differences(declared: Stream, saved: Stream) -> list[str]:
    settings = [
        ("seed", saved.seed, declared.seed),
        ("shuffle", saved.shuffle, declared.shuffle),
        ("shuffle_window", saved.window or None, declared.window or None),
        ("group_by_length", bool(saved.length_groups), bool(declared.length_groups)),
    ]
    if saved.length_groups and declared.length_groups:
        sizes = saved.length_groups.epoch_size, declared.length_groups.epoch_size
        settings.append(("num_samples, which group_by_length depends on,", *sizes))
    return [f"{name} was {was}, and is now {now}" for name, was, now in settings if was != now]


def _source_differences(name: str, declared: Stream, saved: Stream) -> list[str]:
    now, was = declared.sources[name], saved.sources.get(name)
    label = f"source {name!r}" if name else "the dataset"
    if was is None:  # under a new name, the same data would start again and repeat
        renamed = [
            f"{label} was called {old!r}"
            for old, source in saved.sources.items()
            if old not in declared.sources and now.fingerprint and now.same_data(source)
        ]
        return renamed or ([] if saved.removed else _lost_removals(name, declared, saved))
    if not was.same_data(now):
        hint = " (give new data a new name)" if name else ""
        return [f"{label} had {_described(was)}, and now has {_described(now)}{hint}"]
    if was.shards and now.shards and was.shards != now.shards:
        return [f"{label} is cut into other shards, which changes a windowed shuffle"]
    lost = set(saved.without.get(name, ())) - set(declared.without.get(name, ()))
    if lost:
        return [
            f"{label} lacks {len(lost)} of the run's calls of without(), so removed documents "
            "would come back (repeat each call as it was, and add new ones after it)"
        ]
    return []


def _lost_removals(name: str, declared: Stream, saved: Stream) -> list[str]:
    """A state of version 2 knows only its calls of `without`, so a new source must repeat them."""
    stores, calls = stores_in(declared.sources[name].recipe), set(declared.without.get(name, ()))
    return [
        f"source {name!r} reads a store of {old!r} and lacks its calls of without(), so removed "
        "documents could come back (repeat each call on the new source, or first save the run "
        "again with its old sources)"
        for old, source in saved.sources.items()
        if stores_in(source.recipe) & stores and set(saved.without.get(old, ())) - calls
    ]


def stores_in(recipe: object) -> set[str]:
    """Return the fingerprints of the stores that a view's recipe reads."""
    if isinstance(recipe, list):
        return {store for part in recipe[1:] for store in stores_in(part)}
    return {recipe} if isinstance(recipe, str) else set()


def _described(source: Source) -> str:
    steps = _steps(source.recipe)
    return f"{source} by {', then '.join(steps)}" if steps else str(source)


def _steps(recipe: object) -> list[str]:
    """Name the filters and packings in a view's recipe, as they were called."""
    match recipe:
        case [["where", str(expression), *_], parent]:
            return [*_steps(parent), f"where({expression!r})"]
        case [["unique" | "difference" as verb, *_], parent]:
            return [*_steps(parent), f"{verb}()"]
        case [["all but", *_], parent]:
            return [*_steps(parent), "decontaminate()"]
        case [["part", by, seed, *_], parent]:
            return [*_steps(parent), f"split(seed={seed}, by={by!r})"]
        case [["pack", [width, *_], packing, overlong, seed], parent]:
            call = f"pack({width}, {packing!r}, overlong={overlong!r}, seed={seed})"
            return [*_steps(parent), call]
        case [["seq_len", length], parent]:
            return [*_steps(parent), f"seq_len={length}"]
        case [_, parent]:
            return _steps(parent)
    return []


def _shown(schedule: Schedule) -> str:
    stages: list[str] = []
    for position, weights in schedule.items():
        text = ", ".join(f"{name}={weight:.6g}" for name, weight in weights.items())
        stages.append(f"{text} from position {position:,}" if stages else text)
    return "[" + "; then ".join(stages) + "]"
