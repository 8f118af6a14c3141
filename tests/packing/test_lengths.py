from collections import Counter

import numpy as np
import pytest
from made import documents_of

from h5store.packing.fit import Rules
from h5store.packing.lengths import length_histogram, length_report
from h5store.views.packed import pack
from h5store.views.view import View

LENGTHS = np.random.default_rng(0).lognormal(5, 0.8, 600).astype(np.int64) + 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_report_foretells_what_pack_cuts_and_pads(tmp_path):
    view = View(documents_of(tmp_path / "s", [np.ones(length) for length in LENGTHS]))
    report = length_report(LENGTHS)
    wanted = np.percentile(LENGTHS, [0, 50, 90, 99, 100], method="inverted_cdf")
    assert list(report["percentiles"].values()) == wanted.tolist()
    assert [row["seq_len"] for row in report["rows"]] == [128, 256, 512, 1024, 2048]
    for row in report["rows"]:
        assert row["longer"] == np.mean(row["seq_len"] < LENGTHS)
        for packing, estimate in row["packings"].items():
            counts = pack(view, row["seq_len"], packing).counts
            assert estimate["lost"] == pytest.approx(1 - counts["tokens"] / LENGTHS.sum())
            cells = counts["rows"] * row["seq_len"]
            assert estimate["padding"] == pytest.approx(counts["padding_tokens"] / cells)


def test_histograms_add_up_and_know_exactly_what_is_longer_than_a_row():
    total = Counter(length_histogram(LENGTHS[:100])) + Counter(length_histogram(LENGTHS[100:]))
    rounded, exact = length_report(total), length_report(LENGTHS)
    assert rounded["percentiles"] == pytest.approx(exact["percentiles"], rel=0.016)
    assert [row["longer"] for row in rounded["rows"]] == [row["longer"] for row in exact["rows"]]


def test_only_the_packings_that_are_allowed_are_reported():
    chats = length_report(LENGTHS, "text", Rules(splittable=False, supervised=True))
    assert {name: one["overlong"] for name, one in chats["rows"][0]["packings"].items()} == {
        "best-fit": "drop",
        "none": "drop",
    }
    assert list(length_report(LENGTHS, "classification")["rows"][0]["packings"]) == ["none"]
    assert length_report({}) == {"percentiles": {}, "rows": []}
