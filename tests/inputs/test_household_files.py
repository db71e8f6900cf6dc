"""The rows that wait for a join cannot be read from the disk, and only those that it needs must be valid."""

from tempfile import TemporaryFile

import pandas as pd

from topdown.inputs import households
from topdown.inputs.geography import read_geography

BY_SEX = {"attributes": {"sex": ["male", "female"]}, "queries": {"all": ["sex"]}, "input__count": None}


def test_rows_that_are_set_aside_are_encrypted_in_a_file_with_no_name(country, monkeypatch):
    homes = pd.DataFrame({"key": [f"household {number}" for number in range(300)], "id": "01001"})
    joined = {"path": homes, "key": "key", "max_persons": 1, "columns": []}
    pipeline = country.pipeline(counts=homes.assign(sex="male"), input__households=joined, **BY_SEX)
    scratch = country.folder / "scratch"
    scratch.mkdir()
    stores = []

    def watched(dir):
        stores.append(TemporaryFile(dir=dir))  # noqa: SIM115
        return stores[-1]

    monkeypatch.setattr(households, "TemporaryFile", watched)
    records = households.read_joined(pipeline, read_geography(pipeline), scratch)
    assert len(next(records).counts.counts) == len(homes)
    stores[0].seek(0)
    content = stores[0].read()
    assert content and b"household" not in content
    assert not list(scratch.iterdir())


def test_a_file_of_vacant_homes_alone_may_hold_anything_where_ids_have_parts(country):
    country.save("homes/lived_in.csv", "key,county,block\n1,01,001\n")
    country.save("homes/vacant.csv", "key,county,block\n2,,\n")
    joined = {"path": country.folder / "homes", "key": "key", "max_persons": 1}
    settings = {"input__households": joined, "input__area": {"county": 2, "block": 3}}
    assert country.counted("key,sex\n1,female\n", **settings, **BY_SEX) == [(0, 1, 1)]
