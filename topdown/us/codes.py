"""A release in the Bureau's terms: its codes for cells, and its ids for areas."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.errors import UserError
from topdown.common.margins import Axis, Margin, Value
from topdown.common.schema import Schema
from topdown.inputs.formats.text import matches
from topdown.release.reader import Release
from topdown.us.census import ATTRIBUTES, RACE_NAMES, RACES
from topdown.us.layouts import OCCUPANCY

VALUES: dict[str, Sequence[Value]] = {**ATTRIBUTES, "occupancy": OCCUPANCY}
LABELS = {
    "gq_type": (
        "In a household",
        "Correctional facilities for adults",
        "Juvenile facilities",
        "Nursing facilities",
        "Other institutional facilities",
        "College housing",
        "Military quarters",
        "Other noninstitutional facilities",
    ),
    "voting_age": ("Under 18", "18 and over"),
    "hispanic": ("Not Hispanic or Latino", "Hispanic or Latino"),
    "race": tuple("; ".join(RACE_NAMES[k] for k in races) + " alone" * (len(races) == 1) for races in RACES),
}
_STATES = """
    01AL 02AK 04AZ 05AR 06CA 08CO 09CT 10DE 11DC 12FL 13GA 15HI 16ID 17IL 18IN 19IA 20KS 21KY 22LA 23ME 24MD
    25MA 26MI 27MN 28MS 29MO 30MT 31NE 32NV 33NH 34NJ 35NM 36NY 37NC 38ND 39OH 40OK 41OR 42PA 44RI 45SC 46SD
    47TN 48TX 49UT 50VT 51VA 53WA 54WV 55WI 56WY 60AS 66GU 69MP 72PR 78VI
"""
POSTAL_CODES = {state[:2]: state[2:] for state in _STATES.split()}


def bureau_margin(schema: Schema, names: Sequence[str]) -> Margin | None:
    """The margin by `names`, with each one's values in the Bureau's order.

    It is None unless each name is an attribute or a recode with exactly the Bureau's values, in any order.
    """
    own, axes = {axis.name: axis for axis in schema.attributes + schema.recodes}, []
    for name in names:
        if name not in own or set(own[name].values) != set(VALUES[name]):
            return None
        positions = [VALUES[name].index(value) for value in own[name].values]
        codes = tuple(positions[code] for code in own[name].codes)
        axes.append(Axis(name, tuple(VALUES[name]), own[name].attribute, codes))
    return Margin(tuple(axes), schema.shape)


def needed(names: Sequence[str]) -> str:
    """The attributes with their values, for a message."""
    return ", ".join(f"{name} ({VALUES[name][0]} to {VALUES[name][-1]})" for name in names)


def geoids(release: Release, lengths: Sequence[int]) -> pa.Array:
    """The smallest areas' ids, which must all be digits, and of one of these lengths."""
    ids = release.geography.levels[-1].ids.cast(pa.string())
    length = len(ids[0].as_py())
    wrong = ~matches(ids, f"^[0-9]{{{length if length in lengths else lengths[-1]}}}$")
    if wrong.any():
        raise UserError(
            f"{release.folder}: {pc.filter(ids, wrong)[0].as_py()!r} is not a US census id of "
            f"{' or '.join(map(str, lengths))} digits. Use --format microdata, csv or xlsx"
        )
    return ids
