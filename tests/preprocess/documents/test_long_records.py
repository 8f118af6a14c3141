"""With no `overlong`, a record that is longer than a row loses nothing in silence."""

import pytest

from h5store.errors import DataError
from h5store.preprocess import prepare

pytestmark = pytest.mark.filterwarnings("ignore:.*tokens were dropped")

LONG = "word " * 40
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": LONG}]
ROWS = {"tokenizer": "bytes", "seq_len": 64}


@pytest.mark.parametrize("packing", ["concat", "best-fit", "none"])
def test_text_is_split_under_every_packing(tmp_path, packing):
    store = prepare([{"text": LONG}], tmp_path, packing=packing, **ROWS)
    ids = [i for row in store for i in row["input_ids"][: row["length"]].tolist()]
    assert sorted(ids) == sorted([*LONG.encode(), 256])


def test_a_text_to_classify_is_cut(tmp_path):
    store = prepare([{"text": LONG, "label": 1}], tmp_path, **ROWS)
    assert bytes(store[0]["input_ids"].tolist()) == LONG.encode()[:64]


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize(
    ("short", "long"),
    [
        ({"messages": [CHAT[0], CHAT[1] | {"content": "Yes"}]}, {"messages": CHAT}),
        ({"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": LONG}),
        ({"chosen": "a", "rejected": "b"}, {"chosen": "a", "rejected": LONG}),
        ({"source": "a", "target": "b"}, {"source": LONG, "target": "b"}),
    ],
)
def test_any_other_long_record_stops_the_run_until_overlong_is_given(
    tmp_path, short, long, on_error
):
    with pytest.raises(DataError, match=r"line 2: it is \d+ tokens longer.*--overlong drop"):
        prepare([short, long], tmp_path / "a", on_error=on_error, **ROWS)
    assert len(prepare([short, long], tmp_path / "b", overlong="drop", **ROWS)) == 1
    assert len(prepare([short], tmp_path / "c", **ROWS)) == 1


def test_rows_made_from_a_store_of_long_chats_need_overlong_too(tmp_path):
    chats = prepare([{"messages": CHAT}], tmp_path / "a", tokenizer="bytes")
    with pytest.raises(DataError, match="--overlong drop"):
        prepare(chats, tmp_path / "b", seq_len=64)
