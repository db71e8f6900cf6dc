"""Linear and logistic regression by Adam, on gradients that the kernel clips, sums and adds noise to."""

import math
from functools import cached_property

import numpy as np
from scipy.ndimage import binary_propagation
from scipy.special import expit

from topdown.common.arrays import Floats
from topdown.models.fitted import encode_model
from topdown.models.settings import SCALING_EPOCHS, Regression

_DISTANCES = 2.0 ** np.arange(-63, 1)
_KNOTS = np.concatenate([-_DISTANCES[::-1], [0], _DISTANCES])
"""In widths of the declared range."""
_SIGNIFICANT, _IN_TAIL = 5, 2
"""Standard deviations. Noise alone puts the first on a knot in about one histogram of 30,000. The second is
enough for a knot beside one that holds records."""
_LEAST_NOISE = 0.01
"""Of a record. A smaller count is the edge of a record that lies at the next knot."""
_MOMENTUM, _MEMORY = 0.9, 0.999  # Adam's usual rates of forgetting (Kingma and Ba, 2015).


class Scaling:
    """Finds where the numbers lie within their declared ends, by column and in units of `Number.position`.

    Values lie within the `reach` of the `centre`, but for as few as the noise hides. Most lie within the
    `spread`, which is two standard deviations, and at most the reach.

    Gradient descent crawls on a number that fills little of its scale. So the first epochs each draw one
    histogram of every number, whose knots lie at doubling distances from its present middle. A record is
    shared between the two knots beside it, which keeps the mean. The next histogram is centred on that mean,
    and the last gives the scale. To the kernel these sums of short vectors are gradients like any others.
    """

    def __init__(self, model: Regression) -> None:
        self._numbers = {k: each.number for k, each in enumerate(model.variables) if each.number}
        self.centre = {k: own.position(float(own.low + own.high) / 2) for k, own in self._numbers.items()}
        self.reach, self.spread = np.full((2, len(model.variables)), 1 / 2)
        # The knots are densest in the middle, and numbers in too wide a range are usually near zero.
        self._middles = dict.fromkeys(self._numbers, 0.0)
        self._batches = model.training.batches
        self._steps = 0
        self._counts = np.zeros((len(self._numbers), len(_KNOTS)))
        self._length = math.sqrt(len(self._numbers))
        self._noise = max(model.noise(epoch=0) * self._length * math.sqrt(self._batches), _LEAST_NOISE)

    @property
    def finished(self) -> bool:
        return not self._numbers or self._steps == SCALING_EPOCHS * self._batches

    def gradients(self, records: Floats) -> Floats:
        """`(records, numbers * knots)`: each record's part in the histograms."""
        shares, rows = np.zeros((len(records), *self._counts.shape)), np.arange(len(records))
        for k, (column, middle) in enumerate(self._middles.items()):
            place = np.interp(records[:, column].astype(float) - middle, _KNOTS, np.arange(len(_KNOTS)))
            below = np.minimum(place.astype(int), len(_KNOTS) - 2)
            shares[rows, k, below] = (below + 1 - place) / self._length
            shares[rows, k, below + 1] = (place - below) / self._length
        return shares.reshape(len(records), self._counts.size)

    def step(self, gradient: Floats) -> None:
        self._steps += 1
        self._counts += gradient.reshape(self._counts.shape) * self._length
        if self._steps % self._batches == 0:
            for column, counts in zip(self._numbers, self._counts, strict=True):
                self._update(column, counts)
            self._counts[:] = 0

    def _update(self, column: int, counts: Floats) -> None:
        """A histogram that shows nothing above its noise leaves the scale as it was."""
        significant = counts > _SIGNIFICANT * self._noise
        if not significant.any():
            return
        held = binary_propagation(significant, mask=counts > _IN_TAIL * self._noise)
        knots, weights, number = _KNOTS[held], counts[held], self._numbers[column]
        low, high = number.position(float(number.low)), number.position(float(number.high))
        mean = float(np.average(knots, weights=weights))
        centre = min(max(self._middles[column] + mean, low), high)
        self.centre[column] = self._middles[column] = centre
        # Two neighbouring knots may hold one common value, which says nothing of the others' spread.
        if np.ptp(np.flatnonzero(significant)) > 1:
            self.reach[column] = min(np.abs(knots - mean).max(), max(high - centre, centre - low))
            deviation = math.sqrt(np.average((knots - mean) ** 2, weights=weights))
            self.spread[column] = min(2 * deviation, self.reach[column])

    def scaled(self, records: Floats, column: int) -> Floats:
        return np.asarray((records[:, column].astype(float) - self.centre[column]) / self.reach[column])

    def in_own_units(self, column: int) -> tuple[float, float]:
        """A number's centre and reach. Categories are not scaled."""
        if not (number := self._numbers.get(column)):
            return 0.0, 1.0
        return number.origin + self.centre[column] * number.width, float(self.reach[column]) * number.width


class RegressionLearner:
    """Adam does not depend on the gradients' scale, so it needs no count of the records, which is private.

    The first epochs go to `Scaling`. Each number is then centred and divided by its reach.

    Every category has a weight of its own while training. The answer is the mean of the last three
    quarters of the steps, which averages out most of the noise. A ridge penalty, as strong as the noise that
    is left, holds the weights of rare categories, which would otherwise drift without bound.
    """

    def __init__(self, model: Regression, private: bool) -> None:
        self.batches = model.training.batches
        self._model, self._private = model, private
        self._steps = 0
        self._weights, self._mean, self._square, self._sum = np.zeros((4, model.terms))
        self._averaged_from = model.training.epochs * model.training.batches // 4
        self._scaling = Scaling(model)
        self._sizes = [len(variable.labels) or 1 for variable in model.predictors.values()]
        self._firsts = np.cumsum([1, *self._sizes[:-1]])  # Of each predictor's terms, after the intercept.
        averaged_steps = 3 * self._averaged_from + 1
        self._ridge = np.full(model.terms, model.noise(epoch=-1) / math.sqrt(averaged_steps))
        self._ridge[0] = 0  # The intercept is free.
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
            observed = self._scaling.scaled(records, 0)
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
        weights = self._typical * self._sum / (self._steps - self._averaged_from)
        (intercept,), *by_predictor = (own.tolist() for own in np.split(weights, self._firsts))
        shift, scale = self._scaling.in_own_units(0)
        rows = []
        for column, (name, variable) in enumerate(self._model.predictors.items(), 1):
            own = by_predictor[column - 1]
            if variable.number:
                centre, reach = self._scaling.in_own_units(column)
                intercept -= own[0] / reach * centre
                rows.append((name, "", own[0] / reach * scale))
            else:
                intercept += own[0]
                rows += [(name, label, (own[k] - own[0]) * scale) for k, label in enumerate(variable.labels)]
        return [("(intercept)", "", intercept * scale + shift), *rows]

    @cached_property
    def _typical(self) -> Floats:
        """`(terms,)`: the unit of each weight, which sets Adam's steps and the ridge. It is a typical effect:
        one unit of log odds or the outcome's spread, for a category or for a number's spread."""
        outcome, *predictors = self._scaling.spread / self._scaling.reach
        return np.asarray(outcome / np.repeat([1.0, *predictors], [1, *self._sizes]))

    def _terms(self, records: Floats) -> Floats:
        terms = np.zeros((len(records), self._model.terms))
        terms[:, 0] = 1
        for column, first in enumerate(self._firsts, 1):
            if self._model.variables[column].number:
                terms[:, first] = self._scaling.scaled(records, column)
            else:
                terms[np.arange(len(records)), first + records[:, column].astype(int)] = 1
        return terms
