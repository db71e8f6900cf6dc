"""Linear and logistic regression by Adam, on gradients that the kernel clips, sums and adds noise to."""

import math

import numpy as np
from scipy.special import expit

from topdown.common.arrays import Floats
from topdown.models.settings import Regression

_MOMENTUM, _MEMORY = 0.9, 0.999  # Adam's usual rates of forgetting (Kingma and Ba, 2015).
_PRIOR_SD = 1.0
"""A typical effect: one unit of log odds, or half of a numeric outcome's range."""


class Learner:
    """Adam does not depend on the gradients' scale, so it needs no count of the records, which is private.

    Every category has a weight of its own while training. The answer is the mean of the last three
    quarters of the steps, which averages out most of the noise. A ridge penalty, as strong as the noise that
    is left, holds the weights of rare categories, which would otherwise drift without bound.
    """

    def __init__(self, model: Regression) -> None:
        self._model, self._steps = model, 0
        self._weights, self._mean, self._square, self._sum = np.zeros((4, model.terms))
        self._averaged_from = model.training.epochs * model.training.batches // 4
        noise, averaged = model.step_noise, 3 * self._averaged_from + 1
        self._ridge = noise / math.sqrt(averaged) / _PRIOR_SD * (np.arange(model.terms) > 0)
        # The intercept and each predictor add at most 1 to the squared length of a record's terms.
        self._longest = float(model.training.clip) * math.sqrt(1 + len(model.predictors))

    def gradients(self, records: Floats) -> Floats:
        """`(records, terms)`. Each row comes from its own record and the public weights alone."""
        terms, outcome = self._terms(records), self._model.outcome
        predicted, observed = np.einsum("ij,j->i", terms, self._weights), records[:, 0]
        if outcome.event:
            is_event = np.isin(outcome.labels, list(map(str, outcome.event)))
            predicted, observed = expit(predicted), is_event[observed.astype(int)]
        terms *= ((predicted - observed) / self._longest)[:, None]
        return terms

    def step(self, gradient: Floats) -> None:
        self._steps += 1
        gradient = gradient + self._ridge * self._weights
        self._mean += (1 - _MOMENTUM) * (gradient - self._mean)
        self._square += (1 - _MEMORY) * (gradient**2 - self._square)
        mean = self._mean / (1 - _MOMENTUM**self._steps)
        spread = np.sqrt(self._square / (1 - _MEMORY**self._steps))
        self._weights -= float(self._model.training.learning_rate) * mean / np.where(spread, spread, 1)
        if self._steps > self._averaged_from:
            self._sum += self._weights

    def coefficients(self) -> list[tuple[str, str, float]]:
        """Rows of predictor, category and coefficient, in the columns' own units.

        The intercept comes first, and each predictor's first category is its reference.
        """
        weights = iter((self._sum / (self._steps - self._averaged_from)).tolist())
        intercept, rows = next(weights), []
        for name, variable in self._model.predictors.items():
            if number := variable.number:
                slope = next(weights) * 2 / float(number.high - number.low)
                intercept -= slope * float(number.low + number.high) / 2
                rows.append((name, "", slope))
            else:
                effects = [next(weights) for _ in variable.labels]
                intercept += effects[0]
                rows += [
                    (name, label, each - effects[0])
                    for label, each in zip(variable.labels, effects, strict=True)
                ]
        scale, shift = 1.0, 0.0
        if number := self._model.outcome.number:
            scale, shift = float(number.high - number.low) / 2, float(number.low + number.high) / 2
        return [
            ("(intercept)", "", intercept * scale + shift),
            *((name, label, each * scale) for name, label, each in rows),
        ]

    def _terms(self, records: Floats) -> Floats:
        terms, start = np.zeros((len(records), self._model.terms)), 1
        terms[:, 0] = 1
        for variable, values in zip(self._model.predictors.values(), records[:, 1:].T, strict=True):
            if variable.number:
                terms[:, start] = values
            else:
                terms[np.arange(len(records)), start + values.astype(int)] = 1
            start += len(variable.labels) or 1
        return terms
