"""The kernel is small, stands alone, and refuses every wrong proposal before anything is spent."""

import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from topdown.common import runs
from topdown.common.arrays import Counts
from topdown.common.errors import CheckError, UserError
from topdown.common.margins import Axis, Margin
from topdown.privacy import ledger
from topdown.privacy.curator import Curator, store_input
from topdown.privacy.measure import InputRows, Mask, respond, streams
from topdown.privacy.mechanisms import Exact, Gaussian, Geometric, RandomisedResponse, Refused
from topdown.privacy.proposal import Budget, Partition, Query, check_budget
from topdown.privacy.sensitivity import AllMembers, Amount, Person, PersonInHousehold
from topdown.privacy.statement import own_terms
from topdown.privacy.store import Run

ROOT = Path(__file__).resolve().parents[2]
AGE = Axis("age", (0, 1, 2), 0, (0, 1, 2))
BY_AGE, TOTAL = Margin((AGE,), (3,)), Margin((), (3,))
HALF = Fraction(1, 2)
RECORDS = Counts(np.array([0, 3, 1, 0]), np.array([2, 0, 1, 2]), np.array([1, 4, 2, 5]))
ROWS = InputRows(RECORDS, {})
LEVELS = [
    Partition(np.array([0, 0]), [range(2)]),
    Partition(np.array([0, 0, 1, 1]), [range(2), range(2, 4)]),
]
DRAWS = ("measurements", "medians", "sums", "members")


def proposal(epsilon=2, **changes):
    """Two levels that each spend half of a pure ε, to the last digit."""
    query = replace(Query("age", BY_AGE, HALF, Geometric(Fraction(4, epsilon))), **changes)
    return Budget(
        Fraction(epsilon**2, 2),
        Fraction(epsilon),
        Fraction(0),
        Person(),
        {"town": {"total": TOTAL}, "ward": {}},
        ((query,), (query,)),
    )


def curate(folder, budget, levels=LEVELS, records=ROWS):
    store_input(folder / "confidential", budget, [records])
    return Curator.open(folder / "confidential", budget, levels)


def begun(out, token=b"token"):
    run = Run(token, out)
    run.receipts.mkdir(parents=True, exist_ok=True)
    return run


def drawn(folder, curator, kind, depth, number, **options):
    for batch in (1, 0), (1, 1), (0, 0):
        curator.tally(*batch)
    seen, measurer = [], curator.charge(None, begun(folder / "out"), None)
    measurer.commit(kind, depth, number, folder / "part", lambda noisy: seen.extend(noisy) or b"", **options)
    return [each.tolist() for each in seen]


@pytest.fixture(scope="module")
def kernel_files():
    """The files of ours that a fresh interpreter loads, to import every module of the kernel."""
    names = ", ".join(f"topdown.privacy.{path.stem}" for path in (ROOT / "topdown/privacy").glob("[a-z]*.py"))
    listing = "[print(m.__file__) for n, m in sys.modules.items() if n.split('.')[0] == 'topdown']"
    printed = subprocess.check_output([sys.executable, "-c", f"import sys, {names}; {listing}"], text=True)
    return [Path(line) for line in printed.splitlines()]


def test_the_kernel_with_all_that_it_imports_has_at_most_2500_lines(kernel_files):
    assert {path.parent.name for path in kernel_files} == {"topdown", "privacy", "common"}
    assert sum(len(path.read_text(encoding="utf-8").splitlines()) for path in kernel_files) <= 2500


def test_no_import_of_the_kernel_hides_in_a_function(kernel_files):
    for path in kernel_files:
        if path.parent.name != "topdown":
            assert not re.search(r"^ +(from \S+ )?import |import_module", path.read_text("utf-8"), re.M)


def test_the_manual_lists_exactly_the_kernels_files(kernel_files):
    section = (ROOT / "docs/privacy.md").read_text(encoding="utf-8").split("## The kernel")[1].split("\n#")[0]
    listed = set(re.findall(r"`(\w+/\w+\.py)`", "".join(re.findall(r"^\|.*", section, re.M))))
    assert listed == {f"{path.parent.name}/{path.name}" for path in kernel_files if path.stem != "__init__"}


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        (proposal(share=Fraction(2, 3)), "shares of the budget sum to 4/3"),
        (proposal(noise=Geometric(2 - Fraction(1, 10**30))), "too little noise"),
        (proposal(noise=Geometric(Fraction(-2))), "too little noise"),
        (replace(proposal(), contribution=Person(records_per_person=2)), "too little noise"),
        (replace(proposal(), contribution=PersonInHousehold()), "too little noise"),
        (proposal(amount=Amount("income", 0, 100)), "too little noise"),
        (proposal(margin=Margin((replace(AGE, codes=(0, (0, 1), 2)),), (3,))), "exactly once"),
        (proposal(margin=Margin((replace(AGE, codes=(0, 1, 3)),), (3,))), "exactly once"),
        (proposal(margin=Margin((replace(AGE, codes=(0, 1, 2, 1)),), (3,))), "exactly once"),
        (proposal(noise=Gaussian(Fraction(10**6))), "no pure epsilon"),
        (proposal(noise=Exact(Fraction(0))), "no budget covers"),
        (proposal(noise=RandomisedResponse(Fraction(1, 100), 3)), "local neighbours"),
        (replace(proposal(), rho=Fraction(1)), "does not give rho"),
        (replace(proposal(), delta=Fraction(1, 10**6)), "does not give epsilon"),
        (replace(proposal(), contribution=Person("add-remove")), "an invariant shows"),
        (replace(proposal(), contribution=AllMembers(cap=0)), "nothing bounds"),
    ],
)
def test_a_wrong_budget_is_refused(tmp_path, budget, message):
    with pytest.raises(Refused, match=message):
        store_input(tmp_path / "confidential", proposal(), [ROWS])
        Curator.open(tmp_path / "confidential", budget, LEVELS)


@pytest.mark.parametrize(
    ("parents", "batches", "message"),
    [
        ([0, 0, 1, 1], [range(3), range(2, 4)], "overlap"),
        ([0, 0, 1, 1], [range(4), range(4)], "overlap"),
        ([0, 0, 1, 1], [range(2), range(3, 4)], "leave out"),
        ([[0, 1], [0, 0], [1, 1], [1, 1]], [range(4)], "overlap"),
        ([0, 0, 1, 2], [range(4)], "one area of the level above"),
        ([0, 1, 0, 1], [range(4)], "one area of the level above"),
    ],
)
def test_areas_that_are_not_a_partition_are_refused(tmp_path, parents, batches, message):
    with pytest.raises(Refused, match=message):
        curate(tmp_path, proposal(), [LEVELS[0], Partition(np.array(parents), batches)])


def test_an_exact_amount_is_stated_as_an_invariant_or_refused():
    exact = Query("members", TOTAL, Fraction(0), Exact(Fraction(0)), Amount("members", 0, 9))
    budget = replace(proposal(), invariants={"town": {}, "ward": {}}, statistics={"members": ((), (exact,))})
    check_budget(budget)
    assert own_terms(budget)["invariants"] == {"ward": ["members"]}
    assert "add-remove" not in own_terms(budget)["costs"]
    for wrong in replace(budget, invariants={}), replace(budget, contribution=Person("add-remove")):
        with pytest.raises(Refused, match=r"can be stated|an invariant shows"):
            check_budget(wrong)


def test_a_right_proposal_gives_its_invariants_and_draws_each_batch_once(tmp_path):
    curator = curate(tmp_path, proposal(10**6))
    assert drawn(tmp_path, curator, "measurements", 0, 0) == [[[0, 2, 6], [4, 0, 0]]]
    assert curator.tally(0, 0)[0].tolist() == [[8], [4]]
    assert drawn(tmp_path, curator, "measurements", 0, 0) == []


def test_nothing_can_be_drawn_past_the_ledgers_limit(tmp_path):
    curator, terms = curate(tmp_path, proposal()), ledger.Terms(tmp_path / "ledger", "epsilon", Fraction(3))
    curator.charge(terms, begun(tmp_path / "first"), None)
    with pytest.raises(UserError, match="only 1 is left"):
        curator.charge(terms, begun(tmp_path / "second"), None)


def test_there_are_never_more_draws_than_charges(tmp_path):
    curator, terms = curate(tmp_path, proposal()), ledger.Terms(tmp_path / "ledger", "epsilon", Fraction(99))
    draws = []
    for number, (token, out) in enumerate([(b"a", "x"), (b"b", "x"), (b"a", "y")] * 3):
        measurer = curator.charge(terms, begun(tmp_path / out, token), None)
        with suppress(CheckError):  # A draw that was committed under one name gets no second one.
            measurer.commit(
                "measurements", 1, 0, tmp_path / f"part{number}", lambda x: draws.append(x) or b""
            )
    assert len(draws) == len(ledger.read(terms.path).entries) == 3


def test_a_joint_charge_is_the_sum_of_its_parts_and_pays_for_no_other_run(tmp_path):
    curator, terms = curate(tmp_path, proposal()), ledger.Terms(tmp_path / "ledger", "epsilon", Fraction(99))
    homes, persons, other = (begun(tmp_path / name) for name in ("homes", "persons", "other"))
    parts = [ledger.Part(curator.budget, homes, household_rows=True), ledger.Part(curator.budget, persons)]
    for run in homes, persons:
        curator.charge(terms, run, None, parts)
    assert [entry.charge.epsilon for entry in ledger.read(terms.path).entries] == [2 * 2 + 2]
    with pytest.raises(Refused, match="leaves out"):
        curator.charge(terms, other, None, parts)
    with pytest.raises(Refused, match="leaves out"):
        curator.charge(terms, homes, None, [ledger.Part(proposal(1), homes), parts[1]])
    curator.charge(terms, other, None, [parts[0], ledger.Part(curator.budget, other)])
    assert ledger.read(terms.path).spent == 12


def test_a_charge_cannot_be_used_again_for_other_batches_or_shares(tmp_path):
    run, (top, wards) = begun(tmp_path / "out"), proposal().levels
    curate(tmp_path, proposal()).charge(None, run, None)
    others = [
        (proposal(), [LEVELS[0], replace(LEVELS[1], batches=[range(1), range(1, 4)])]),
        (replace(proposal(), levels=((), (*top, *wards))), LEVELS),
    ]
    for budget, levels in others:
        with pytest.raises(CheckError, match="charged for other draws"):
            Curator.open(tmp_path / "confidential", budget, levels).charge(None, run, None)


def test_a_batch_has_no_second_number(tmp_path):
    with pytest.raises(Refused, match="second receipt"):
        drawn(tmp_path, curate(tmp_path, proposal()), "measurements", 1, -1)


def test_a_run_whose_receipts_are_gone_is_not_charged(tmp_path):
    terms = ledger.Terms(tmp_path / "ledger", "epsilon", Fraction(3))
    with pytest.raises(CheckError, match="what was drawn is unknown"):
        curate(tmp_path, proposal()).charge(terms, Run(b"token", tmp_path / "out"), None)
    assert not terms.path.exists()


def test_a_report_is_made_only_under_a_budget_that_covers_it():
    def local(epsilon):
        reports = Query("reports", BY_AGE, Fraction(1), RandomisedResponse(Fraction(epsilon), 3))
        return replace(proposal(1000), contribution=Person("local"), levels=((), (reports,)))

    assert [named.tolist() for named in respond(local(1000), [2, 0])] == [[2], [0]]
    for budget, cell, message in [
        (local(1001), 0, "too little noise"),
        (local(1000), 3, "outside the cells"),
        (proposal(), 0, "only the local model"),
    ]:
        with pytest.raises(Refused, match=message):
            next(respond(budget, [cell]))


def test_each_seeded_query_has_noise_of_its_own_whatever_else_is_drawn():
    def bits(draw, *names):
        queries = [replace(proposal().levels[0][0], name=name) for name in names]
        return [stream.words(2, np.uint64).tobytes() for stream in streams(1, draw, 0, 0, queries)]

    assert len({each for draw in DRAWS for each in bits(draw, "age", "pay")}) == 2 * len(DRAWS)
    assert all(bits(draw, "age", "pay")[1:] == bits(draw, "pay") for draw in DRAWS)


def test_a_mask_withholds_entries_and_moves_no_count(tmp_path):
    mask = Mask(np.array([[True, False, True], [False, False, True]]), np.array([1, 0]))
    assert drawn(tmp_path, curate(tmp_path, proposal(10**6)), "measurements", 0, 0, masks=[mask]) == [
        [6, 4, 0]
    ]


def test_the_kernel_clips_and_centres_amounts_whatever_the_reader_gives(tmp_path):
    query = Query("pay", TOTAL, HALF, Geometric(Fraction(1, 1000)), Amount("pay", 10, 30))
    budget = replace(proposal(10**6), levels=((), ()), statistics={"sums": ((query,), ())})
    rows = InputRows(RECORDS, {"pay": np.array([10**15, 21, -5, 20])})
    assert drawn(tmp_path, curate(tmp_path, budget, records=rows), "sums", 0, 0) == [[[10 - 2 * 10], [4]]]


@pytest.mark.parametrize("seed", range(5))
def test_a_table_in_many_runs_adds_up_to_the_same_answers(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(runs, "_RUN_ENTRIES", 2)
    rng, budget = np.random.default_rng(seed), proposal(10**6)
    chunks = [Counts(*rng.integers([[0], [0], [1]], [[4], [3], [9]], (3, 5))) for _ in range(6)]
    store_input(tmp_path / "confidential", budget, [InputRows(chunk, {}) for chunk in chunks])
    curator = Curator.open(tmp_path / "confidential", budget, LEVELS)
    expected = Counts.join(chunks).into(LEVELS[1].parents).dense(2, 3)
    assert drawn(tmp_path, curator, "measurements", 0, 0) == [expected.tolist()]
