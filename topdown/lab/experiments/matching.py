"""For each other method, the least ε at which topdown's tables are as accurate on average.

Only the budget of the first variant changes, as the choice of split and layout does not depend on its size.
The search halves a ladder of budgets, in light trials with no reconstruction. Only the rung that it finds has
the full trials.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache

from topdown.common.errors import UserError
from topdown.lab.experiments.arms import Arm, at_epsilon
from topdown.lab.experiments.results import Match, Trials
from topdown.lab.experiments.trials import OVERALL_ERROR

LADDER = [Fraction(f"{10 ** (step / 40):.3g}") for step in range(-80, 121)]
"""Values of ε from 0.01 to 1,000, each 6% above the last. Eight halvings find one."""
_ENOUGH_TABLES = 2_500
"""The mean error of so many is steady enough to halve by, so a large input needs one seed for that."""


def find_matches(
    ours: Trials, others: Sequence[Trials], seeds: Sequence[int], run: Callable[[Arm, Sequence[int]], Trials]
) -> list[Match]:
    """`run` gives an arm's trials, or raises a `UserError` that says why it failed."""
    few = math.ceil(_ENOUGH_TABLES / ours.means.areas[OVERALL_ERROR])

    @cache
    def error_at(epsilon: Fraction, count: int) -> float:
        return run(at_epsilon(ours.arm, epsilon, attacked=False), seeds[:count]).error

    def match(method: Trials) -> Match:
        try:
            least = bisect_left(LADDER, True, key=lambda epsilon: error_at(epsilon, few) <= method.error)
            # The mean of all the seeds may put it a rung or two lower, or higher.
            while least and error_at(LADDER[least - 1], len(seeds)) <= method.error:
                least -= 1
            for epsilon in LADDER[least:]:
                trials = run(at_epsilon(ours.arm, epsilon, attacked=True), seeds)
                if trials.error <= method.error:
                    return Match(method, trials)
        except UserError as error:
            return Match(method, None, str(error))
        return Match(method, None, f"no ε up to {int(LADDER[-1]):,} is as accurate")

    return [match(method) for method in others]
