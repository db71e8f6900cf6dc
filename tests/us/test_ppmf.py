from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from topdown.cli import main
from topdown.common.errors import UserError
from topdown.pipeline.model import load_pipeline
from topdown.us.ppmf import import_ppmf
from topdown.us.synth import synth

PERRY = Path(__file__).parents[3] / "shared" / "data" / "perry-ppmf"
HEADER = "TABBLKST,TABBLKCOU,TABTRACTCE,TABBLK,GQTYPE_PL,VOTING_AGE,CENHISP,CENRACE\n"
PERSON = "01,105,686800,1000,0,2,1,01\n"


def microdata(counts, tract, seed):
    people = counts.loc[np.repeat(counts.index, counts["count"])].sample(frac=1, random_state=seed)
    ids = people.geoid.str
    area = {"TABBLKST": ids[:2], "TABBLKCOU": ids[2:5], tract: ids[5:11], "TABBLK": ids[11:]}
    cell = {"GQTYPE_PL": people.gq_type, "VOTING_AGE": people.voting_age, "CENHISP": people.hispanic}
    return pd.DataFrame(area | cell | {"CENRACE": people.race.map("{:02}".format)})


@pytest.mark.parametrize(("seed", "tract", "separator"), [(0, "TABTRACTCE", "|"), (1, "TABTRACT", ",")])
def test_shuffled_people_of_several_states_give_back_their_counts(tmp_path, seed, tract, separator):
    source = load_pipeline(synth(600, tmp_path / "source", seed=seed))
    counts = pd.read_parquet(source.input.path)
    people = microdata(counts, tract, seed)
    (tmp_path / "parts").mkdir()
    for part in range(2):
        people[part::2].to_csv(tmp_path / "parts" / f"{part}.csv", sep=separator, index=False)
    pipeline = load_pipeline(import_ppmf(tmp_path / "parts", tmp_path / "out", blocks=source.geography.path))
    pd.testing.assert_frame_equal(pd.read_parquet(pipeline.input.path), counts)
    assert pd.read_parquet(pipeline.geography.path).equals(pd.read_parquet(source.geography.path))
    assert (pipeline.constraints, pipeline.privacy) == (source.constraints, source.privacy)
    assert pipeline.geography.overlays == ("place", "district") and not pipeline.input.public


def test_only_a_public_file_can_do_without_a_list_of_blocks(tmp_path, capsys):
    (tmp_path / "in.csv").write_text(HEADER + PERSON + "1,105,686800,1000,0,2,1,1\n")
    command = ["import", "ppmf", str(tmp_path / "in.csv"), "--out", str(tmp_path / "out")]
    assert main(command) == 2
    message = capsys.readouterr().err
    assert all(words in message for words in ("which are inhabited", "--blocks", "--public"))
    assert not (tmp_path / "out").exists()
    assert main([*command, "--public"]) == 0
    pipeline = load_pipeline(tmp_path / "out" / "pipeline.yaml")
    assert pd.read_parquet(pipeline.input.path).values.tolist() == [["011056868001000", 0, 2, 1, 1, 2]]
    assert pipeline.input.public
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_an_empty_file_needs_a_list_of_blocks(tmp_path):
    (tmp_path / "in.csv").write_text(HEADER)
    (tmp_path / "blocks.csv").write_text("GEOID\n11056868001000\n")
    with pytest.raises(UserError, match="holds nobody"):
        import_ppmf(tmp_path / "in.csv", tmp_path / "out", public=True)
    import_ppmf(tmp_path / "in.csv", tmp_path / "out", blocks=tmp_path / "blocks.csv")
    assert pd.read_parquet(tmp_path / "out" / "counts.parquet").empty
    assert pd.read_parquet(tmp_path / "out" / "areas.parquet").geoid.tolist() == ["011056868001000"]


@pytest.mark.parametrize(
    ("person", "block", "message"),
    [
        ("01,105,686800,1000,0,2,1,64\n", "", "line 3: unknown value of CENRACE '64'"),
        ("01,105,686800,1000,3,1,1,01\n", "", "line 3: .* nobody under 18"),
        ("01,105,686800,100A,0,2,1,01\n", "", "line 3: .* 15 digits"),
        ("02,105,686800,1000,0,2,1,01\n", "", "line 3: .*'021056868001000' is not in the list"),
        ("01,105,686800,1000,0,2,1,é\n", "", "line 3: .*--encoding"),
        ("", "011056868001000\n", "011056868001000 is repeated"),
        ("", "01105686800\n", "blocks.csv, line 3: .* 15 digits"),
    ],
)
def test_bad_rows_are_refused_and_nothing_is_left(tmp_path, person, block, message):
    (tmp_path / "in.csv").write_text(HEADER + PERSON + person, encoding="cp1252")
    (tmp_path / "blocks.csv").write_text("geoid\n011056868001000\n" + block)
    with pytest.raises(UserError, match=message):
        import_ppmf(tmp_path / "in.csv", tmp_path / "out", blocks=tmp_path / "blocks.csv")
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not PERRY.exists(), reason="needs ../shared/data")
def test_the_bureaus_demonstration_file_is_read(tmp_path):
    import_ppmf(PERRY / "persons.csv", tmp_path, public=True)
    counts = pd.read_parquet(tmp_path / "counts.parquet")
    assert counts["count"].sum() == 10_588
    assert set(counts.geoid) == set(pd.read_csv(PERRY / "areas.csv", dtype=str).geoid)


def test_a_districts_code_is_its_states_own(tmp_path):
    (tmp_path / "in.csv").write_text(HEADER + PERSON)
    (tmp_path / "blocks.csv").write_text(
        "geoid,senate_district,place\n"
        "011056868001000,001,0100124\n"
        "021056868001000,1,00124\n"
        "021056868001001,ZZZ,99999\n"
        "021056868001002,00A,Nome\n"
        "021056868001003,999,999\n"
    )
    import_ppmf(tmp_path / "in.csv", tmp_path / "out", blocks=tmp_path / "blocks.csv")
    areas = pd.read_parquet(tmp_path / "out" / "areas.parquet").fillna("none")
    assert areas.senate_district.tolist() == ["01001", "02001", "none", "0200A", "none"]
    assert areas.place.tolist() == ["0100124", "0200124", "none", "Nome", "0200999"]
