"""Results at the prompt and in a notebook."""

from dataclasses import dataclass

import pandas as pd

from topdown.common.terminal import Displayed


@dataclass(frozen=True, repr=False)
class Result(Displayed):
    table: pd.DataFrame

    def _brief(self):
        return "A <b>heading</b>", self.table


def test_a_long_table_is_cut_and_labels_stay_text():
    result = Result(pd.DataFrame({"name": ["<script>\x07"] * 1000, "error": 1 / 3, "gap": float("nan")}))
    assert len(repr(result).splitlines()) < 20 and "985 more rows" in repr(result)
    assert "0.333" in repr(result) and "nan" not in repr(result) and "\x07" not in repr(result)
    assert "<table" in result._repr_html_()
    assert "<script" not in result._repr_html_() and "<b>" not in result._repr_html_()
