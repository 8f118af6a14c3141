"""`where` keeps what SQL would, and says at the call what is wrong with an expression."""

import pickle
import sqlite3

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made import column_of, documents_of, numbers

import h5store
from h5store import StateError, UsageError
from h5store.core.conditions import Condition
from h5store.order.selection import Ranges
from h5store.views.recipes import rebuild
from h5store.views.view import View
from h5store.views.where import matching, where

LENGTHS = [1, 2, 3, 4, 5, 6]
COLUMNS = {
    "score": [1, None, 2.5, 3, -1, 0.1],
    "lang": ["en", "de", None, "", "én", "en"],
    "good": [True, False, None, True, False, True],
    "meta.id": [2**60, 2**60 + 1, 3, None, 5, 6],
    "class": ["a`b", "b", "a", "b", "tokens", "en"],
    "tokens": [6, 5, 4, 3, 2, 1],
    "narrow": list(np.array([0.1, np.nan, 1, 2, 3, 4], np.float16)),
    "point": [[1, 2], None, [1, 2], [1, 2], [1, 2], [1, 2]],
    "empty": [None] * 6,
}


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    ids = [[1] * size for size in LENGTHS]
    return View(documents_of(tmp_path_factory.mktemp("s"), ids, columns=COLUMNS, shard_tokens=6))


@pytest.mark.parametrize(
    ("expression", "kept"),
    [
        (" score >= 1 and\nlang in ('en', 'de') and tokens <= 8192 ", [0]),
        ("0 < score <= 2.5 > tokens", [0]),
        ("score != 3", [0, 2, 4, 5]),
        ("not score < 3", [3]),
        ("score is None or score == -1", [1, 4]),
        ("None != lang", [0, 1, 3, 4, 5]),
        ("lang in ['de', None]", [1, 2]),
        ("lang not in {'de', None}", [0, 3, 4, 5]),
        ("lang not in ()", [0, 1, 3, 4, 5]),
        ("'n' in lang", [0, 4, 5]),
        ("lang == `class`", [5]),
        ("`class` == 'a`b' or `class` == \"`\"", [0]),
        ("good", [0, 3, 5]),
        ("not good or good in (None,)", [1, 2, 4]),
        (f"meta.id in ({2**60 + 1}, 3.0, 5.5, {2**70})", [1, 2]),
        (f"meta.id < {2**70} and `tokens` > tokens", [0, 1, 2]),
        ("narrow == 0.1 or narrow in (4, 1e9)", [0, 5]),
        ("not narrow > 1e9", [0, 2, 3, 4, 5]),
        ("point is None", [1]),
        ("empty == 'a' or not empty > 1 or empty in (1,) or 'a' in empty", []),
    ],
)
def test_an_expression_keeps_the_same_on_disk_and_in_memory(view, expression, kept):
    assert matching(view, expression).tolist() == kept
    columns = {name: column_of(values) for name, values in COLUMNS.items()}
    condition = pickle.loads(pickle.dumps(Condition(expression)))
    assert np.flatnonzero(condition.test(columns, np.array(LENGTHS))).tolist() == kept


SIGNS = st.sampled_from(["==", "!=", "<", "<=", ">", ">="])
COMPARISONS = st.one_of(
    st.builds("score {} {}".format, SIGNS, st.sampled_from(["-1", "0.1", "2.5", "tokens"])),
    st.builds("{} {} lang".format, st.sampled_from(["''", "'en'", "'f'"]), SIGNS),
    st.sampled_from(["good", "lang in ('en', 'én')", "score not in (1, 3)"]),
)
EXPRESSIONS = st.recursive(
    COMPARISONS,
    lambda inner: (
        st.builds("not ({})".format, inner)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=6,
)


@given(EXPRESSIONS)
def test_nulls_behave_as_in_sqlite(view, expression):
    database = sqlite3.connect(":memory:")
    database.execute("create table documents (score, lang, good, tokens)")
    rows = zip(COLUMNS["score"], COLUMNS["lang"], COLUMNS["good"], LENGTHS, strict=True)
    database.executemany("insert into documents values (?, ?, ?, ?)", rows)
    kept = [
        row for (row,) in database.execute(f"select rowid - 1 from documents where {expression}")
    ]
    database.close()
    assert matching(view, expression).tolist() == kept


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("scor > 1", r"no column 'scor' \(did you mean score\?\). Its columns are: score, lang"),
        ("score > 99", "None of the 6 documents of .* matches 'score > 99'"),
        ("score > '1'", "score is a number, and cannot be compared with the string '1'"),
        ("`class` in ('a', 1)", "`class` is a string, and cannot be compared with the number 1"),
        ("good == 1", "good is a bool"),
        ("score", "score is a number"),
        ("point == 1", "point has several values"),
        ("lang in ('en')", "`in` is written as"),
        ("lang in (en, de)", "For text, write 'en'"),
        ("'score' > 1", "neither 'score' nor 1 is a column"),
        ("score < None", "None has no order"),
        ("good is True", "`is` goes only with None"),
        ("score < 1e999", "too large"),
        ("score + 1 > 2", r"score \+ 1 is no plain comparison"),
        ("(score > 1) & good", "no plain comparison"),
        ("print('run').x == 1", "no plain comparison"),
        ("True", "no plain comparison"),
        ("score = 1", "cannot be parsed"),
        ("good # and score > 1", "cannot be parsed"),
        ("", "cannot be parsed"),
        ("\0", "cannot be parsed"),
        pytest.param("not " * 100 + "good", "nests", id="deep"),
        pytest.param("-" * 100_000 + "1 < score", "cannot be parsed", id="deeper"),
        (len, "where takes text"),
    ],
)
def test_a_bad_expression_is_refused_at_the_call(view, expression, message, capsys):
    with pytest.raises(UsageError, match=message):
        where(view, expression)
    assert not capsys.readouterr().out


def test_where_and_lengths_follow_views_of_joined_stores(view, tmp_path, monkeypatch):
    monkeypatch.setattr("h5store.views.view._STEP", 3)
    other = documents_of(tmp_path, [[1] * 7, [1] * 8], columns={"lang": ["en", "fr"]})
    backwards = View(h5store.open([view.store, other])).picked(Ranges([range(7, -1, -1)]))
    assert backwards.all_lengths().tolist() == [8, 7, 6, 5, 4, 3, 2, 1]
    english = where(backwards, "lang == 'en'")
    assert english.all_lengths().tolist() == [7, 6, 1]
    assert where(english, "score is not None").all_lengths().tolist() == [6, 1]


def test_the_fingerprint_follows_the_choice_and_the_recipe_makes_it_again(view, tmp_path):
    chosen = where(view, "score >= 2")
    assert chosen.fingerprint == where(view, "tokens in (3, 4)").fingerprint
    assert chosen.fingerprint != where(view, "tokens in (3, 5)").fingerprint
    again = rebuild(chosen.recipe, {view.fingerprint: view.store})
    assert (again.fingerprint, again.all_lengths().tolist()) == (chosen.fingerprint, [3, 4])
    ids = [[1] * size for size in LENGTHS]
    for name, message in [("score", "chooses other documents"), ("rank", "no column 'score'")]:
        other = documents_of(tmp_path / name, ids, columns={name: LENGTHS}, shard_tokens=6)
        with pytest.raises(StateError, match=message):
            rebuild(chosen.recipe, {other.fingerprint: other})


def test_rows_cannot_be_filtered(tmp_path):
    with pytest.raises(UsageError, match="`where` needs documents"):
        where(View(numbers(tmp_path, 3)), "value > 1")
