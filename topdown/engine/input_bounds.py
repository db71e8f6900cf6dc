"""Checking true counts against the constraints that the pipeline says they meet."""

from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.geography.batches import Areas
from topdown.pipeline.rules import Rules, first_broken


def meets_input_bounds(truth: Counts, areas: Areas, rules: Rules) -> bool:
    try:
        check_input_bounds(truth, areas, rules, "input")
    except UserError:
        return False
    return True


def check_input_bounds(truth: Counts, areas: Areas, rules: Rules, source: str) -> None:
    """Raise a `UserError` that names the first area whose true counts break a constraint."""
    for rule, bounds in rules.input_bounds(areas):
        area = first_broken(truth, rule, bounds)
        if area is not None:
            count, low, high = (
                rule.tally(truth, len(areas))[area, 0],
                bounds.low[area, 0],
                bounds.high[area, 0],
            )
            limit = f"below its min of {low:.0f}" if count < low else f"above its max of {high:.0f}"
            raise UserError(
                f"{source}: area {areas.ids[area]} breaks {rule.name}: it counts {count}, {limit}"
            )
