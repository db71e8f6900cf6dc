import runpy
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from exported import counts, tally

from topdown.cli.entry import main

ROOT = Path(__file__).parents[3]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in "linked", "office":
        shutil.copytree(ROOT / "examples" / name, tmp_path / "examples" / name)
    monkeypatch.chdir(tmp_path)


def command(line):
    assert main(line.split()) == 0, line


def test_the_three_linked_products_agree_and_verify_together(checkout, capsys):
    command("run examples/linked/census.yaml --out out")
    command("verify out")
    printed = capsys.readouterr().out
    assert "ties between products" in printed and "Budget      rho 6," in printed
    homes, persons, detail = (counts(Path("out", name), "block") for name in ("housing", "persons", "detail"))
    occupied = tally(homes[homes.occupancy == "occupied"], "area")
    residents = tally(persons[persons.gq_type == 0], "area")
    assert occupied.keys() == residents.keys() and all(residents[k] >= occupied[k] for k in occupied)
    by = ["area", "voting_age", "hispanic"]
    assert tally(detail.assign(voting_age=np.where(detail.age < 18, 1, 2)), by) == tally(persons, by)


def test_the_tutorial_ends_in_a_workbook_with_the_exact_population(checkout):
    command("run examples/office/pipeline.yaml --out out/office")
    command("export out/office --format xlsx --out out/census.xlsx")
    book, census = (
        openpyxl.load_workbook("out/census.xlsx"),
        pd.read_excel("examples/office/census.xlsx", header=2, engine="openpyxl"),
    )
    assert [cell.value for cell in book["T1"][7][:4]] == ["country", "country", None, census.Total.sum()]
    assert ("enumeration area", "01001", "Baie Claire") in [row[:3] for row in book["T2"].values]


@pytest.mark.parametrize(("name", "options"), [("linked", {"blocks": 60}), ("office", {})])
def test_the_scripts_make_the_examples_files(tmp_path, name, options):
    runpy.run_path(ROOT / "examples" / name / "make_data.py")["make_data"](tmp_path, **options)
    shipped = {path.name for path in (ROOT / "examples" / name).glob("*") if path.suffix in (".csv", ".xlsx")}
    assert {path.name for path in tmp_path.iterdir()} == shipped
