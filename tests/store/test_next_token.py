import numpy as np
import pytest
from made import document_schema, documents_of, store_of

import h5store
from h5store.order.selection import Ranges
from h5store.stores.concat_rows import with_next_token
from h5store.views.packed import pack
from h5store.views.view import View

TEXTS = ["abcdefghijk", "lm", "nopqrstuvwxyz0123", "456", "789"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    folder = tmp_path_factory.mktemp("next")
    rows = store_of(folder / "rows", TEXTS, seq_len=8, workers=1)
    documents = View(documents_of(folder / "documents", [[*t.encode(), 256] for t in TEXTS]))
    return {
        "stored": View(rows),
        "cut": View(h5store.open(rows, seq_len=5)),
        "packed": View(pack(documents, 8)),
        "shuffled": View(pack(documents, 8, seed=1)),
        "truncated": View(pack(documents, 8, "concat", "truncate")),
        "best-fit": View(pack(documents, 8, "best-fit")),
    }


def fields(view):
    return view.store.schema.unpack(view.store.read(view.rows(np.arange(view.size)).tolist()))


@pytest.mark.parametrize("kind", ["stored", "cut", "packed", "shuffled", "truncated"])
def test_each_concat_row_ends_with_the_first_token_of_the_next(views, kind):
    view = views[kind]
    wider = with_next_token(view)
    plain, more = fields(view), fields(wider)
    for name in ("input_ids", "loss_mask", "doc_start"):
        assert np.array_equal(more[name][:, :-1], plain[name])
        assert np.array_equal(more[name][:-1, -1], plain[name][1:, 0])
    assert (more["length"] - plain["length"]).tolist() == [1] * (view.size - 1) + [0]
    assert more["loss_mask"][:, 1:].sum() == plain["length"].sum() - 1
    assert (wider.fingerprint, wider.recipe) == (view.fingerprint, view.recipe)
    assert wider.store.origin(0) == view.store.origin(0)


def test_in_a_join_other_rows_gain_only_padding(views):
    parts = [views["best-fit"], views["packed"].picked(Ranges([range(2)]))]
    joined = View.join(parts)
    more, plain = fields(with_next_token(joined)), fields(joined)
    assert (more["length"] - plain["length"]).tolist() == [0] * parts[0].size + [1, 1]
    assert np.array_equal(more["input_ids"][:, :-1], plain["input_ids"])


def test_only_rows_of_text_have_a_next_token(tmp_path):
    pairs = documents_of(tmp_path / "s", [[1]], document_schema("seq2seq"), second=[[2]])
    for view in (View(pairs), View(pack(View(pairs), 4))):
        with pytest.raises(h5store.UsageError, match="Only rows of text"):
            with_next_token(view)
