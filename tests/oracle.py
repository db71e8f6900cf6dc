"""Runs a scenario through the public interface, and compares what it shows with counts made by pandas."""

import re
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import yaml
from scenarios import GEOGRAPHIES, Product

import topdown

DEALING_FLOOR, TYPICAL_DEALING_FLOOR = 5, 0.5
"""The most that dealing may leave in one entry, and in a product's entries on average."""
MANY_MARGINS = 5
UNSEEN_ERROR = 3
"""An error so small may occur in none of a few replicates, which then give a margin of 0."""
_REPLICATES = 6
_UNDECLARED = 4


@dataclass
class Question:
    """A table to ask for. If it was `declared`, all of it must be shown."""

    geography: str
    by: list[str]
    where: dict | None = None
    mean: str | None = None
    declared: bool = False


def find_faults(scenario, budget, folder, seed, *, exact):
    """A sentence for each table that is wrong. It must be `exact`, or else not many margins away."""
    faults, releases = [], []
    together = "share" in scenario.products[0].pipeline
    for product in scenario.products:
        try:
            if together and product is scenario.products[0]:
                _run_together(scenario, budget, folder, seed)
            release = folder / "out" / product.name
            if not together:
                release = _run(product, scenario.areas, budget, folder / product.name, seed)
        except topdown.UserError as refusal:
            return faults if product.refusable else [*faults, f"{product.name} was refused: {refusal}"]
        replicates = None
        if not exact:
            out = folder / product.name / "replicates"
            replicates = topdown.replicate(release, out, runs=_REPLICATES, tied_to=releases, workers=1)
        errors = []
        for question in _questions(product, np.random.default_rng(seed)):
            table = _beside_truth(product, release, replicates, question)
            faults += [f"{product.name}, {question}: {each}" for each in _faults(product, question, table)]
            errors += list(abs(table["count"] - table.true_count).dropna())
        if exact and np.mean(errors) > TYPICAL_DEALING_FLOOR:
            faults.append(f"{product.name}: the mean error is {np.mean(errors):.2f}")
        releases.append(release)
    return faults


def _write_files(product: Product, areas, folder: Path):
    folder.mkdir(parents=True)
    if product.listed_cells is not None:
        areas = areas.merge(product.listed_cells, how="cross")
    for name, rows in (product.files | {"areas.csv": areas}).items():
        rows.to_csv(folder / name, index=False)


def _run_together(scenario, budget, folder: Path, seed):
    products = {}
    for product in scenario.products:
        _write_files(product, scenario.areas, folder / product.name)
        text = yaml.safe_dump(product.pipeline, sort_keys=False).replace(" path: ", f" path: {product.name}/")
        own = products[product.name] = yaml.safe_load(
            re.sub(r"release: \.\./(\w+)/release", r"product: \1", text)
        )
        geography, privacy = own.pop("geography"), own.pop("privacy")
        own["split"] = privacy.pop("split", None)
    budget = {
        key: x if key == "delta" else x * len(products) for key, x in budget.items()
    }  # Each has its own.
    census = {"geography": geography, "privacy": privacy | budget, "products": products}
    (folder / "census.yaml").write_text(yaml.safe_dump(census, sort_keys=False))
    topdown.run(folder / "census.yaml", folder / "out", workers=1, seed=seed)


def _run(product: Product, areas, budget, folder: Path, seed):
    _write_files(product, areas, folder)
    pipeline = product.pipeline | {"privacy": product.pipeline["privacy"] | budget}
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(pipeline, sort_keys=False))
    # Linked products must not share their noise, or their errors would not be independent.
    own_seed = seed * 1000 + sum(product.name.encode())
    topdown.run(folder / "pipeline.yaml", folder / "release", workers=1, seed=own_seed)
    return folder / "release"


def _questions(product, rng):
    """Every declared table and sum, and some tables that nobody declared."""
    pipeline = product.pipeline
    for table in pipeline["tables"].values():
        for geography in table.get("geographies", GEOGRAPHIES):
            yield Question(geography, table["by"], table.get("where"), declared=True)
    for name, declared in pipeline.get("sums", {}).items():
        for geography in GEOGRAPHIES:
            yield Question(geography, declared["by"], mean=name, declared=geography in declared["levels"])
    yield Question("ward", [])
    margins = [list(by) for size in (1, 2) for by in combinations(pipeline["attributes"], size)]
    for number in rng.permutation(len(margins))[:_UNDECLARED]:
        yield Question(str(rng.choice(GEOGRAPHIES)), margins[number])


def _beside_truth(product, release, replicates, question):
    """The published table, with the columns `true_count` and, for a sum, `true_sum`."""
    shown = topdown.tabulate(
        release,
        question.geography,
        question.by,
        where=question.where,
        mean=question.mean,
        replicates=replicates,
        zeros=True,
    )
    records = product.records.assign(area=product.records[question.geography], true_count=1, true_sum=0)
    for name, values in (question.where or {}).items():
        records = records[records[name].isin(values)]
    if question.mean:
        declared = product.pipeline["sums"][question.mean]
        records = records.assign(true_sum=records[question.mean].clip(declared["from"], declared["to"]))
    truth = records.groupby(["area", *question.by], as_index=False)[["true_count", "true_sum"]].sum()
    return shown.merge(truth, how="outer").fillna({"true_count": 0, "true_sum": 0})


def _faults(product, question, table):
    error, floor = abs(table["count"] - table.true_count), DEALING_FLOOR if product.dealt else 0
    wrong = {}
    if question.declared:
        wrong["declared, but not shown"] = table["sum" if question.mean else "count"].isna()
    if "margin" in table:
        wrong["shown with no margin"] = table["count"].notna() & table.margin.isna()
        wrong["many margins away"] = error > MANY_MARGINS * table.margin + UNSEEN_ERROR
    else:
        wrong["not the true count"] = error > floor
    if question.mean:
        wrong["a mean of nobody"] = (table["count"] == 0) & table["mean"].notna()
        if "margin" in table:
            missed = abs(table["mean"] - table.true_sum / table.true_count.replace(0, np.nan))
            wrong["a mean many margins away"] = missed > MANY_MARGINS * table.mean_margin + 1
        else:
            highest = product.pipeline["sums"][question.mean]["to"]
            wrong["not the true sum"] = abs(table["sum"] - table.true_sum) > highest * error.max()
    for fault, rows in wrong.items():
        if rows.any():
            yield f"{fault} in {rows.sum()} of {len(table)} rows\n{table[rows].head(3).to_string()}"
