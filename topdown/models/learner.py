"""Linear and logistic regression by Adam, on gradients that the kernel clips, sums and adds noise to."""

import math
from functools import cached_property

import numpy as np
from scipy.special import expit

from topdown.common.arrays import Floats
from topdown.models.fitted import encode_model
from topdown.models.scales import Scaling
from topdown.models.settings import Number, Regression

_MOMENTUM, _MEMORY = 0.9, 0.999  # Adam's usual rates of forgetting (Kingma and Ba, 2015).


class Learner:
    """Adam does not depend on the gradients' scale, so it needs no count of the records, which is private.

    The first epochs go to `Scaling`. Each number is then centred and divided by its reach.

    Every category has a weight of its own while training. The answer is the mean of the last three
    quarters of the steps, which averages out most of the noise. A ridge penalty, as strong as the noise that
    is left, holds the weights of rare categories, which would otherwise drift without bound.
    """

    def __init__(self, model: Regression, private: bool) -> None:
        self.batches = model.training.batches
        self._model, self._private, self._steps = model, private, 0
        self._weights, self._mean, self._square, self._sum = np.zeros((4, model.terms))
        self._averaged_from = model.training.epochs * model.training.batches // 4
        self._scaling = Scaling(model)
        noise, averaged = model.noise(epoch=-1), 3 * self._averaged_from + 1
        self._ridge = noise / math.sqrt(averaged) * (np.arange(model.terms) > 0)
        # The intercept and each predictor add at most 1 to the squared length of a record's terms.
        self._longest = float(model.training.clip) * math.sqrt(1 + len(model.predictors))

    def gradients(self, records: Floats) -> Floats:
        """`(records, terms)`. Each row comes from its own record and the public weights alone."""
        if not self._scaling.finished:
            return self._scaling.gradients(records)
        terms, outcome = self._terms(records), self._model.outcome
        predicted = np.einsum("ij,j->i", terms, self._weights * self._typical)
        if outcome.event:
            is_event = np.isin(outcome.labels, list(map(str, outcome.event)))
            predicted, observed = expit(predicted), is_event[records[:, 0].astype(int)]
        else:
            observed = self._scaled(records, 0)
        terms *= ((predicted - observed) / self._longest)[:, None]
        return terms

    def step(self, gradient: Floats) -> None:
        if not self._scaling.finished:
            self._scaling.step(gradient)
            return
        self._steps += 1
        gradient = gradient + self._ridge * self._weights
        self._mean += (1 - _MOMENTUM) * (gradient - self._mean)
        self._square += (1 - _MEMORY) * (gradient**2 - self._square)
        mean = self._mean / (1 - _MOMENTUM**self._steps)
        spread = np.sqrt(self._square / (1 - _MEMORY**self._steps))
        self._weights -= float(self._model.training.learning_rate) * mean / np.where(spread, spread, 1)
        if self._steps > self._averaged_from:
            self._sum += self._weights

    def encode(self) -> bytes:
        return encode_model(self._model, self.coefficients(), self._private)

    def coefficients(self) -> list[tuple[str, str, float]]:
        """Rows of predictor, category and coefficient, in the columns' own units.

        The intercept comes first, and each predictor's first category is its reference.
        """
        weights = iter((self._typical * self._sum / (self._steps - self._averaged_from)).tolist())
        intercept, rows = next(weights), []
        for column, (name, variable) in enumerate(self._model.predictors.items(), 1):
            if variable.number:
                centre, reach = self._in_own_units(column, variable.number)
                slope = next(weights) / reach
                intercept -= slope * centre
                rows.append((name, "", slope))
            else:
                effects = [next(weights) for _ in variable.labels]
                intercept += effects[0]
                rows += [
                    (name, label, each - effects[0])
                    for label, each in zip(variable.labels, effects, strict=True)
                ]
        number = self._model.outcome.number
        shift, scale = self._in_own_units(0, number) if number else (0.0, 1.0)
        return [
            ("(intercept)", "", intercept * scale + shift),
            *((name, label, each * scale) for name, label, each in rows),
        ]

    @cached_property
    def _typical(self) -> Floats:
        """`(terms,)`: the unit of each weight, which sets Adam's steps and the ridge. It is a typical effect:
        one unit of log odds or the outcome's spread, for a category or for a number's spread."""
        filled = {column: scale.spread / scale.reach for column, scale in self._scaling.scales.items()}
        outcome, *predictors = (filled.get(column, 1.0) for column in range(len(self._model.variables)))
        sizes = [len(variable.labels) or 1 for variable in self._model.predictors.values()]
        return np.asarray(outcome / np.repeat([1.0, *predictors], [1, *sizes]))

    def _in_own_units(self, column: int, number: Number) -> tuple[float, float]:
        """A number's centre and reach."""
        scale = self._scaling.scales[column]
        return number.origin + scale.centre * number.width, scale.reach * number.width

    def _scaled(self, records: Floats, column: int) -> Floats:
        scale = self._scaling.scales[column]
        return np.asarray((records[:, column].astype(float) - scale.centre) / scale.reach)

    def _terms(self, records: Floats) -> Floats:
        terms, start = np.zeros((len(records), self._model.terms)), 1
        terms[:, 0] = 1
        for column, variable in enumerate(self._model.predictors.values(), 1):
            if variable.number:
                terms[:, start] = self._scaled(records, column)
            else:
                terms[np.arange(len(records)), start + records[:, column].astype(int)] = 1
            start += len(variable.labels) or 1
        return terms
