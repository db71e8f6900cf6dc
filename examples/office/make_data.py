"""Make up the example's spreadsheet and lookup table, as an office might save them: `make_data.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import xlsxwriter

DISTRICTS = {
    "Côte Nord": ["Baie Claire", "Cap Gris", "Île Longue"],
    "Hautes Terres": ["Forêt Haute", "Trois Lacs"],
    "Vallée": ["Grand Pré", "Pont Neuf", "Rivière Salée"],
}
AGES = {"0-14": 0.2, "15-29": 0.19, "30-49": 0.26, "50-64": 0.19, "65+": 0.16}


def make_data(folder: Path) -> None:
    rng = np.random.default_rng(0)
    districts = [(region, name) for region, names in DISTRICTS.items() for name in names]
    rows = [
        (f"{number:02}{area + 1:03}", district, region, f"Health zone {number // 3 + 1}" * (area < 12))
        for number, (region, district) in enumerate(districts, 1)
        for area in range(rng.integers(8, 17))
    ]
    areas = pd.DataFrame(rows, columns=["Code", "District", "Region", "health_zone"])
    areas.to_csv(folder / "areas.csv", sep=";", encoding="cp1252", index=False, mode="x")
    with (folder / "census.xlsx").open("xb") as file, xlsxwriter.Workbook(file) as book:
        sheet = book.add_worksheet("Residents")
        sheet.write_row(0, 0, ["Residents by enumeration area, sex and age (made up)"])
        sheet.write_row(2, 0, ["Code", "Sex", *AGES, "Total"])
        for number, code in enumerate(areas.Code):
            counts = rng.poisson(rng.gamma(3, 70) * np.array([list(AGES.values())] * 2)).tolist()
            for row, (sex, own) in enumerate(zip(["F", "M"], counts, strict=True), 3 + 2 * number):
                sheet.write_row(row, 0, [int(code), sex, *own, sum(own)])


if __name__ == "__main__":
    make_data(Path(sys.argv[1]))
