"""The `postprocess` section."""

from typing import Literal

from topdown.pipeline.fields import Section


class Postprocess(Section):
    estimator: Literal["full", "classic", "bayes"] = "full"
    solver: Literal["native", "cvxpy"] = "native"
