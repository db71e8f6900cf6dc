"""Commented pipeline files with the 2020 production settings.

Only names of ours go into the templates, never text from a user's files.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from topdown.us.census import FACILITY_COLUMNS, OVERLAY_WIDTHS, PREFIXES, RACE_NAMES
from topdown.us.dhc import RELGQ

PIPELINE = "pipeline.yaml"

_LEVEL_WEIGHTS = dict(zip(["nation", *PREFIXES], (104, 1440, 447, 687, 1256, 165), strict=True))
_QUERY_WEIGHTS = {  # At each level, from the top.
    "total": (0, 3773, 3126, 1567, 1705, 5),
    "race": (52, 6, 10, 8, 3, 9),
    "hispanic": (26, 6, 10, 5, 3, 5),
    "voting_age": (26, 6, 10, 5, 3, 5),
    "institution": (26, 6, 10, 5, 3, 5),
    "gq_type": (26, 6, 10, 5, 3, 5),
    "hispanic_race": (130, 12, 28, 1933, 1055, 21),
    "age_race": (130, 12, 28, 20, 9, 21),
    "age_hispanic": (26, 6, 10, 5, 3, 5),
    "age_hispanic_race": (442, 34, 101, 67, 24, 71),
    "detailed": (3213, 230, 754, 482, 1288, 3945),
}
_WITHOUT_GQ_TYPE = {"institution": "total", "gq_type": "total", "age_hispanic_race": "detailed"}
"""The queries that become the same as another when `gq_type` is summed out."""


def write_pipeline(
    path: Path, template: str, columns: Sequence[str], suffix: str = "parquet", **facts: bool
) -> None:
    """`columns` are those of the areas file, which decide the overlays and the bounds. `facts` are what else
    the template asks, such as whether the input is `public`."""
    environment = Environment(
        loader=PackageLoader("topdown.us", ""),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    gq_type = template != "pl94"  # Summary files do not cross group quarters with anything.
    text = environment.get_template(f"{template}.yaml.jinja").render(
        facts,
        columns=columns,
        suffix=suffix,
        overlays=[name for name in OVERLAY_WIDTHS if name in columns],
        facilities=[name for name in FACILITY_COLUMNS if name in columns],
        gq_type=gq_type,
        split=_split({} if gq_type else _WITHOUT_GQ_TYPE),
        prefixes=PREFIXES,
        races=RACE_NAMES,
        relgq=list(enumerate(RELGQ)),
    )
    path.write_text(text, encoding="utf-8")


def write_census(folder: Path, pipelines: Mapping[str, str]) -> None:
    """Write the pipelines in the folder once more, as the products of one file. Each keeps its budget."""
    products = {name: yaml.safe_load((folder / file).read_bytes()) for name, file in pipelines.items()}
    total = sum(Fraction(str(each["privacy"]["rho"])) for each in products.values())
    for each in products.values():
        shared, privacy = {key: each.pop(key) for key in ("version", "geography")}, each.pop("privacy")
        each |= {"share": str(Fraction(str(privacy.pop("rho"))) / total), "split": privacy.pop("split")}
        for tie in each.get("ties", ()):
            tie["product"] = tie.pop("release")
    content = shared | {"privacy": {"rho": str(total), **privacy}, "products": products}
    about = f"# {' and '.join(pipelines.values())} in one run, on the sum of their budgets.\n"
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=110)
    (folder / "census.yaml").write_text(about + text, encoding="utf-8")


def _split(merged: dict[str, str]) -> list[tuple[str, int, list[str]]]:
    """Each level's name and weight, and its `query: weight` entries."""
    split = []
    for position, (level, weight) in enumerate(_LEVEL_WEIGHTS.items()):
        queries: Counter[str] = Counter()
        for query, weights in _QUERY_WEIGHTS.items():
            queries[merged.get(query, query)] += weights[position]
        split.append((level, weight, [f"{query}: {share}" for query, share in queries.items() if share]))
    return split
