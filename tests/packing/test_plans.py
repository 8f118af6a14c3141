import pickle

import numpy as np
import pytest
import slow_packing
from hypothesis import given, settings
from hypothesis import strategies as st
from made import documents_of, ids_of, read

from h5store.core.samples import START
from h5store.hashing import digest
from h5store.order.selection import Listed
from h5store.packing import plans
from h5store.views.packed import pack
from h5store.views.view import View

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LENGTHS = [3, 8, 6, 4, 2, 7, 13, 1, 5, 5, 25, 2, 9, 1, 1, 10, 4, 3, 20, 6, 2, 2, 7, 3]
PACKINGS, OVERLONG = ["concat", "best-fit", "none"], ["split", "truncate", "drop"]


def numbered(folder, lengths, first=0, **options):
    """Write a store in which token t of document d has the id 100 * d + t."""
    ids = [100 * (first + number) + np.arange(length) for number, length in enumerate(lengths)]
    return documents_of(folder, ids, **options)


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    first = numbered(folder / "a", LENGTHS[:16], shard_tokens=30)
    second = numbered(folder / "b", LENGTHS[16:], 16, shard_tokens=30)
    view = View.join([View(first), View(second)])
    assert len(view.store.shards) > 3
    return view


def tokens_of(rows):
    return [[divmod(token, 100) for token in ids] for ids in ids_of(rows)]


def documents_of_rows(rows):
    return [list(dict.fromkeys(document for document, _ in row)) for row in tokens_of(rows)]


@settings(max_examples=20)
@given(
    picked=st.none() | st.lists(st.integers(0, len(LENGTHS) - 1), min_size=1, max_size=30),
    ascending=st.booleans(),
    width=st.integers(1, 26),
    seed=st.none() | st.integers(-1, 3),
    window=st.sampled_from([3, 16_384]),
)
@pytest.mark.parametrize("overlong", OVERLONG)
@pytest.mark.parametrize("packing", PACKINGS)
def test_rows_are_as_documented_and_each_token_comes_once_or_is_counted(
    joined, packing, overlong, picked, ascending, width, seed, window
):
    numbers, view = list(range(len(LENGTHS))), joined
    if picked:
        numbers = sorted(picked) if ascending else picked
        view = joined.picked(Listed(numbers, joined.size))
    shard_sizes = joined.store.shards.sizes
    shard_of = np.repeat(np.arange(len(shard_sizes)), shard_sizes).tolist()
    wanted = slow_packing.plan(numbers, LENGTHS, shard_of, width, packing, overlong, seed, window)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "WINDOW", window)
        if not wanted:
            with pytest.raises(ValueError, match="No document is left"):
                pack(view, width, packing, overlong, seed)
            return
        rows = pack(view, width, packing, overlong, seed)
    delivered = tokens_of(rows)
    assert delivered == wanted

    tokens = sorted(token for row in delivered for token in row)
    every = sorted((number, token) for number in numbers for token in range(LENGTHS[number]))
    counts = rows.counts
    assert counts["tokens"] == len(tokens)
    assert len(tokens) + sum(counts["tokens_dropped"].values()) == len(every)
    assert counts["padding_tokens"] == len(rows) * width - len(tokens)
    if overlong == "split":
        assert tokens == every

    [stored] = read(rows).sequences
    starts = np.split(stored.flags & START, stored.starts[1:])
    every_chunk = 100 if packing == "concat" else width
    for marked, row in zip(starts, delivered, strict=True):
        firsts = [place for place, (_, token) in enumerate(row) if token % every_chunk == 0]
        assert np.flatnonzero(marked).tolist() == firsts
    if rows.ascending:
        shards = [shard_of[row[0][0]] for row in delivered]
        assert np.repeat(np.arange(len(shard_sizes)), rows.shards.sizes).tolist() == shards
    else:
        with pytest.raises(ValueError, match="stored order"):
            View(rows).shard_rows()


def test_plans_never_change(tmp_path):
    view = View(numbered(tmp_path / "s", LENGTHS[:8]))
    assert documents_of_rows(pack(view, 10, "best-fit")) == [[0, 5], [1, 4], [2, 3], [6], [6, 7]]
    shuffled = pack(view, 10, "best-fit", seed=7)
    assert documents_of_rows(shuffled) == [[1, 4], [6], [6, 5], [7, 0], [3, 2]]
    shuffled = pack(view, 10, "concat", seed=7)
    assert documents_of_rows(shuffled) == [[1, 6], [6], [6, 5, 7, 0], [0, 3, 4, 2], [2]]
    step = ["pack", [10], "concat", "split", None]
    assert pack(view, 10).recipe == [step, view.fingerprint]
    assert pack(view, 10).fingerprint == digest(step, [view.fingerprint])


def test_best_fit_over_several_windows_never_changes():
    lengths = np.arange(40_000) * 7919 % 700 + 1
    group = plans.Group(0, np.arange(40_000), lengths).shuffled(0)
    plan = plans.ListedPlan(*plans.plan_listed([group], 1, 512, True))
    listed = [values.tolist() for values in (plan.documents, plan.chunks, plan.edges)]
    assert (plan.shard_sizes, digest(listed)) == ([27383], "6eaae18ad412ff07")


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_plan_is_compact_and_survives_pickling(tmp_path, packing):
    view = View(documents_of(tmp_path / "s", [[1, 2, 3]] * 20_000))
    rows = pack(view, 8, packing, seed=0)
    pickled = pickle.dumps(rows)
    assert len(pickled) < 12 * view.size
    assert ids_of(pickle.loads(pickled), [5, 0]) == ids_of(rows, [5, 0])


def test_concat_over_whole_stores_reads_no_length_to_start(joined, monkeypatch):
    for store in joined.store.leaves:
        monkeypatch.setattr(store, "spans", None)
    assert tokens_of(pack(joined, 5))[0] == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]
