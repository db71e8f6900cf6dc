import numpy as np
import pandas as pd
import pytest

from topdown import UserError
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline
from topdown.release.manifest import public_pipeline, restore_pipeline

TABLE = (
    "code,branch,sector,title,sector_title\n"
    "011,01,A,Crops,Farms\n012,01,A,Other,\n10,,C,Other,Works\nN,,,None,\n"
)
LEVELS = {"sector": {"column": "sector"}, "branch": {"column": "branch"}}


def load(folder, text, name="tree.csv", sections=None, **keys):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    settings = {
        "geography": {"area": "id", "levels": {"all": {}, "id": {"column": "id"}}},
        "attributes": {"code": {"path": folder / name, **keys}},
        "tables": {"t": {"by": ["code"]}},
        "privacy": {"rho": 1},
    }
    return load_pipeline(settings | (sections or {}))


def paths(pipeline):
    """Each leaf's code at every level, from the top."""
    levels = pipeline.cells.levels("code")
    return [[str(each.values[each.codes[leaf]]) for each in levels] for leaf in range(len(levels[-1].values))]


@pytest.mark.parametrize("levels", [LEVELS, list(LEVELS), LEVELS | {"branch": {"prefix": 2}}])
def test_a_code_with_no_parent_stands_for_itself(tmp_path, levels):
    pipeline = load(tmp_path, TABLE, levels=levels, not_stated="?")
    assert paths(pipeline) == [
        ["A", "01", "011"],
        ["A", "01", "012"],
        ["C", "10", "10"],
        ["N"] * 3,
        ["?"] * 3,
    ]


def test_a_release_keeps_the_tree_and_its_labels_but_not_its_path(tmp_path):
    names, own = {"code": "title", "sector": "sector_title"}, {"labels": {"sector": {"C": "Industry"}}}
    stored = public_pipeline(load(tmp_path, TABLE, sections=own, levels=LEVELS, names=names))
    pipeline = restore_pipeline(stored)
    assert "tree.csv" not in str(stored) and paths(pipeline)[0] == ["A", "01", "011"]
    assert pipeline.labels_of("code") == ["Crops", "Other (012)", "Other (10)", "None"]
    assert pipeline.labels_of("sector") == ["Farms", "Industry", "None"]


def test_an_inner_code_may_have_a_leafs_text(tmp_path):
    pipeline = load(tmp_path, "\ufeff1\r\n@ 2\r\n@ 3\r\n\r\n 1 \r\n\x1a", "t.HRC", levels=["top"])
    assert paths(pipeline) == [["1", "2"], ["1", "3"], ["1 (itself)", "1"]]


@pytest.mark.parametrize("seed", range(10))
def test_a_ragged_tree_is_the_same_from_a_hrc_as_from_a_table(tmp_path, seed):
    rng, lines, rows = np.random.default_rng(seed), [], []

    def grow(above):
        for number in range(rng.integers(1, 4) + (not above)):
            code = f"{above[-1] if above else 'c'}{number}"
            lines.append("." * len(above) + " " * rng.integers(3) + code)
            if len(above) < 3 and (len(lines) <= 3 or rng.random() < 0.6):
                grow([*above, code])
            else:
                rows.append([*above, *[""] * (3 - len(above)), code])

    grow([])
    table = pd.DataFrame(rows, columns=["a", "b", "c", "code"]).to_csv(index=False)
    expected = [[each or row[-1] for each in row] for row in rows]
    assert paths(load(tmp_path, table, levels=["a", "b", "c"])) == expected
    assert paths(load(tmp_path, "\n".join(lines), "t.hrc", lead=".")) == expected


@pytest.mark.parametrize(
    ("text", "keys", "problem"),
    [
        ("code,a\n1,x\n1,y\n", {"levels": ["a"]}, "line 3: code '1' has two parents"),
        ("code,a,b\n1,x,p\n2,y,p\n", {"levels": ["a", "b"]}, "line 3: b 'p' has two parents"),
        ("code\n170\n1070\n", {"levels": {"a": {"prefix": 2}}}, "line 2: .* may have lost a leading zero"),
        ("code\n1\nTotal\n", {}, "line 3: .* is a total"),
        ("code\n1\n", {"levels": {"code": {"prefix": 1}}}, r"levels\.code: 'code' is already an attribute"),
        ("code\n1\n", {"levles": []}, r"attributes\.code\.levles: unknown key"),
    ],
)
def test_a_faulty_table_is_refused(tmp_path, text, keys, problem):
    with pytest.raises(UserError, match=problem):
        load(tmp_path, text, **keys)


@pytest.mark.parametrize(
    ("text", "levels", "problem"),
    [
        ("A\n@@1\n", [], "line 2: expected a code, at most one @ deeper"),
        ("A\n@1\nB\n@ 1\n", [], "line 4: the code '1' is repeated from line 2"),
        ("A\n.1\n", ["a"], "has 0 above its leaves"),
        ("Total\n@A\n@@1\n@B\n@@2\n", ["a"], "Leave the total out"),
        ("\n", [], "holds no codes"),
        ("Süd".encode("cp1252"), [], "encoding"),
    ],
)
def test_a_faulty_hrc_is_refused(tmp_path, text, levels, problem):
    with pytest.raises(UserError, match=problem):
        load(tmp_path, text, "t.hrc", levels=levels)


def test_the_confidential_input_is_no_tree(tmp_path):
    with pytest.raises(UserError, match=r"attributes\.code\.path: this is the confidential input"):
        load(tmp_path, "id,code\n1,a\n", sections={"input": {"path": tmp_path / "tree.csv", "area": "id"}})


def test_a_recode_may_be_of_a_recode_but_not_of_itself(tmp_path):
    recodes = {
        "half": {"of": "tens", "breaks": [0, 20]},
        "tens": {"of": "code", "breaks": [0, 10, 20]},
        "known": {"of": "half", "groups": {"yes": ["0-19", "20+"], "no": ["N"]}},
    }
    schema = load(tmp_path, "code\n5\n15\n25\nN\n", sections={"recodes": recodes}).cells
    assert (schema.axis("half").codes, schema.axis("known").codes) == ((0, 0, 1, 2), (0, 0, 0, 1))
    recodes["tens"]["of"] = "known"
    with pytest.raises(UserError, match="of one another"):
        load(tmp_path, "code\n5\n", sections={"recodes": recodes})


@pytest.mark.parametrize(
    ("by", "level", "dealt"), [("code", "id", False), ("code", "all", True), ("a", "id", True)]
)
def test_a_large_tree_is_fitted_whole_only_where_the_smallest_areas_use_its_leaves(
    tmp_path, by, level, dealt
):
    text = "\n".join(["code", *map(str, range(1000, 3000))])
    tables = {"tables": {"t": {"by": [by], "geographies": [level]}}}
    assert Design.of(load(tmp_path, text, sections=tables, levels={"a": {"prefix": 2}})).dealt == dealt
