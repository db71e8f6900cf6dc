"""The pipeline file, as people write it."""

from fractions import Fraction

import pytest

from topdown import UserError
from topdown.common import limits
from topdown.pipeline.document import parse_overrides
from topdown.pipeline.model import load_pipeline

TEXT = """\
input: {path: people.csv, area: id}
geography:
  path: areas.csv
  area: id
  levels: {all: {}, block: {prefix: 3}}
attributes:
  owner: [no, yes]
  code: [010, 020]
  age: {from: 0, to: 9}
recodes:
  band: {of: age, groups: {young: {from: 0, to: 4}, old: {from: 5, to: 9}}}
queries:
  total: []
  detailed: [owner, code, age]
privacy:
  epsilon: 0.1
  delta: 1e-10
"""


@pytest.fixture
def load(tmp_path):
    def load(text=TEXT, *settings):
        (tmp_path / "pipeline.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_pipeline(tmp_path / "pipeline.yaml", parse_overrides(settings))

    return load


def test_scalars_are_read_from_their_text(load, tmp_path):
    pipeline = load()
    assert {axis.name: axis.values for axis in pipeline.cells.attributes} == {
        "owner": ("no", "yes"),
        "code": ("010", "020"),
        "age": tuple(range(10)),
    }
    assert (pipeline.privacy.epsilon, pipeline.privacy.delta) == (Fraction(1, 10), Fraction(1, 10**10))
    assert pipeline.input.path == tmp_path / "people.csv"


def test_a_file_saved_on_windows_is_the_same_pipeline(load):
    assert load(TEXT.replace("\n", "\r\n").encode("utf-8-sig")).model_dump() == load().model_dump()


def test_set_changes_and_removes_keys(load):
    privacy = load(TEXT, "privacy.delta=null", "privacy.split={all: 0, block: 1/3}").privacy
    assert privacy.delta is None and privacy.split["block"].weight == Fraction(1, 3)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("epsilon", "epsilom", ["line 16", "'epsilom'", "'epsilon'"]),
        ("  delta: 1e-10", "  epsilon: 2", ["line 17", "repeated from line 16"]),
        ("0.1", "0", ["line 16", "privacy.epsilon", "must be positive"]),
        ("0.1", "0,1", ["line 16", "'0,1' is not a number"]),
        ("0.1", "1e999999999", ["line 16", "not a number"]),
        ("[owner, code, age]", "[owner, cod]", ["line 14", "'cod'", "code"]),
        ("from: 5", "from: 6", ["line 11", "5 of age is in no group"]),
        ("from: 5", "from: 4", ["line 11", "4 of age is in two groups"]),
        ("  owner:", "  count:", ["line 7", "output column"]),
        ("[no, yes]", "[no, no]", ["line 7", "repeated"]),
        ("[010, 020]", "{from: 1, to: 60000}", ["line 14", "1,200,000 entries", "limit is 1,000,000"]),
        ("  delta: 1e-10", "  split: {block: 1}", ["line 17", "no weight for level 'all'"]),
        ("  total: []", "\ttotal: []", ["not valid YAML", "line 13"]),
    ],
)
def test_a_mistake_is_named_with_its_line(load, old, new, words):
    with pytest.raises(UserError) as caught:
        load(TEXT.replace(old, new))
    assert all(word in str(caught.value) for word in ["pipeline.yaml", *words]), caught.value


def test_another_encoding_is_named(load):
    with pytest.raises(UserError, match="not UTF-8"):
        load(TEXT.encode("utf-16"))


ALIASES = "".join(f"x{k + 1}: &a{k + 1} [{f'*a{k}, ' * 9}]\n" for k in range(12))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"{TEXT}x0: &a0 [1]\n{ALIASES}", "aliases repeat more than the limit"),
        (TEXT + "x: &a [*a]\n", "nested without end"),
        (TEXT + "x: " + "[" * 30 + "]" * 30, "line 18: nested more than 20 deep"),
        (TEXT + "#" * limits.PIPELINE, "over the limit of 4,194,304 characters"),
        (TEXT.replace("  age:", "".join(f"  a{k}: [x]\n" for k in range(28)) + "  age:"), "31 attributes"),
        (
            TEXT.replace("  age:", "".join(f"  a{k}: {{from: 1, to: 999}}\n" for k in range(5)) + "  age:"),
            "cells",
        ),
        (TEXT.replace("[no, yes]", "{from: 0, to: 1000000}"), "1,000,001 values; the limit"),
        (
            TEXT + "constraints: [&c {max: 0, where: {age: {from: 1, to: 999999}}}" + ", *c" * 500 + "]",
            "pass the",
        ),
        (TEXT.replace("[no, yes]", '[no, "\\ud800"]'), "line 7: .* is no character"),
        (TEXT.replace("[no, yes]", '[no, "\\UFFFFFFFF"]'), "not valid YAML"),
        (TEXT.replace("0.1", "1e0_099999999"), "not a number of at most 120 digits"),
        (TEXT.replace("0.1", "9" * 400), "not a number of at most 120 digits"),
        (TEXT.replace("people.csv", "~nobody9/x.csv"), "a home folder that does not exist"),
        (TEXT.replace("people.csv", '"a\\0"'), "expected a path"),
        (TEXT.replace("path: areas", "path:\u00a0areas"), "line 3: has a no-break space"),
        (TEXT.replace("[no, yes]", "[no,\u00a0yes]"), "line 7: has a no-break space"),
        (TEXT.replace("  code", "\u00a0\u00a0code"), "line 8: has a no-break space"),
    ],
    ids=lambda value: value[-25:],
)
def test_an_odd_file_gets_a_message(load, text, problem):
    with pytest.raises(UserError, match=problem):
        load(text)
