"""Commented pipeline files with the 2020 production settings.

Only names of ours go into the templates, never text from a user's files.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from topdown.us.census import FACILITY_COLUMNS, PREFIXES, RACE_NAMES
from topdown.us.dhc import RELGQ

PIPELINE = "pipeline.yaml"

_LEVEL_WEIGHTS = {
    "nation": 104,
    "state": 1440,
    "county": 447,
    "tract": 687,
    "block_group": 1256,
    "block": 165,
}
_QUERY_WEIGHTS = {  # At each level, in the order above.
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


@dataclass(frozen=True)
class InputFiles:
    """What a template must know of the files that its pipeline will read."""

    columns: list[str]
    """Those of the areas file. They decide which bounds are written."""
    overlays: tuple[str, ...] = ()
    gq_type: bool = True
    suffix: str = "parquet"
    detailed: bool = False
    """Whether detailed tables will be tied to the release."""
    public: bool = False

    def write_pipeline(self, path: Path, template: str) -> None:
        environment = Environment(
            loader=PackageLoader("topdown.us", ""),
            undefined=StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )
        text = environment.get_template(f"{template}.yaml.jinja").render(
            **asdict(self),
            prefixes=PREFIXES,
            races=RACE_NAMES,
            relgq=list(enumerate(RELGQ)),
            facilities=[name for name in FACILITY_COLUMNS if name in self.columns],
            split=_split({} if self.gq_type else _WITHOUT_GQ_TYPE),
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
