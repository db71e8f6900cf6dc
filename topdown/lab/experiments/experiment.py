"""`topdown experiment`: variants of a pipeline over replicates, with common seeds."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from topdown.common.errors import UserError, unknown
from topdown.common.files import owner_only, replacing
from topdown.common.schedule import progress, worker_count
from topdown.common.scratch import lock
from topdown.engine.cluster import SMALL_JOB_SECONDS, open_scheduler, workers_that_fit
from topdown.lab.evaluation.metrics import Score
from topdown.lab.experiments.arms import Arm, prepare
from topdown.lab.experiments.file import Criterion, ExperimentFile, expand, place_of
from topdown.lab.experiments.report import report_on
from topdown.lab.experiments.results import Study, Trials, find_match
from topdown.lab.experiments.trials import TrialOutcome, attempt
from topdown.lab.reports.builder import CONFIDENTIAL, Report, Reported, check_folder
from topdown.pipeline.document import Document, with_frames
from topdown.pipeline.model import PathName

_FORMAT_VERSION = 1
"""That of a stored run."""
_SCORING_SECONDS = 0.2
"""About what scoring one small run takes."""
_KILLED = "it ended every worker that tried it, which usually means too little memory"
RESULTS, VARIANTS, MATCHES = "results.csv", "variants.csv", "matches.csv"
DISCLOSURE = (
    f"{CONFIDENTIAL}: the input is not public. These results are computed from it without noise, and "
    "choosing a budget or a split by them is itself a disclosure that no budget covers. Tune on public or "
    "synthetic data (input.public: true) where you can."
)
_log = logging.getLogger("topdown")


@dataclass(frozen=True, eq=False, repr=False)
class Experiment(Reported):
    """`results`, `variants` and `matches` are the contents of the CSV files of those names in `folder`."""

    results: pd.DataFrame
    variants: pd.DataFrame
    matches: pd.DataFrame
    folder: Path
    confidential: bool
    _report: Report

    @property
    def failures(self) -> dict[str, str]:
        """Why each failed variant did."""
        pairs = zip(self.variants["variant"], self.variants["failure"], strict=True)
        return {name: failure for name, failure in pairs if failure}


def experiment(
    file: PathName | Mapping[str, Any],
    out: PathName,
    *,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
    replicates: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Experiment:
    """Run every variant on every seed, and write the results and a report in the folder `out`.

    `file` is an experiment file or its content. `overrides`, `input` and `geography` change its base
    pipeline. Runs that `out` already holds are not repeated. A variant that fails is left out of the
    results and listed in `failures`. No release is written and no ledger is charged.
    """
    document = Document(dict(file), "experiment") if isinstance(file, Mapping) else Document.read(Path(file))
    if replicates is not None:
        document = document.changed({"replicates": replicates})
    settings = document.validate(ExperimentFile)
    variants = expand(settings, document, with_frames(overrides, input, geography))
    folder = Path(out)
    worker_count(workers)  # Refuses a bad number before any work is done.
    check_folder(folder, "experiment", {RESULTS: "variant", VARIANTS: "variant", MATCHES: "method"})
    with progress("Reading the input and checking the variants"):
        arms = prepare(variants, settings.attack)
    criteria = _criteria(settings, document, arms)
    confidential = not all(each.pipeline.input and each.pipeline.input.public for each in variants)
    if confidential:
        _log.warning(DISCLOSURE)
    folder.mkdir(0o700 if confidential else 0o777, parents=True, exist_ok=True)
    runner = _Runner(folder / ".runs", workers, scheduler, public=not confidential)
    runner.folder.mkdir(0o700, exist_ok=True)
    with lock(runner.folder / "lock", f"another experiment is working in {folder}"):
        study = Study(runner.run(arms, settings.seeds), criteria, settings.seeds)
        if study.others and not study.tried[0].failure:
            with progress("Finding the ε that matches each method", len(study.others), "method") as advance:
                for method in study.others:
                    study.matches.append(find_match(study.tried[0], method, study.seeds, runner.run_one))
                    advance()
        return _write(study, folder, confidential)


@dataclass(frozen=True)
class _Runner:
    """Keeps each run in `folder`, named by the digest of all that decides it, so a stale one is not found."""

    folder: Path
    workers: int | None
    address: str | None
    public: bool

    def run(self, arms: Sequence[Arm], seeds: Sequence[int]) -> list[Trials]:
        failures = self._run_missing(arms, seeds)
        return [
            Trials(arm, [self._load(arm, seed) or [] for seed in seeds], failures.get(arm.digest, ""))
            for arm in arms
        ]

    def run_one(self, arm: Arm, seeds: Sequence[int]) -> Trials:
        """In this process if it is quick. A failure is raised."""
        runner = replace(self, workers=1) if arm.seconds * len(seeds) < SMALL_JOB_SECONDS else self
        (trials,) = runner.run([arm], seeds)
        if trials.failure:
            raise UserError(f"{trials.name} failed: {trials.failure}")
        return trials

    def _run_missing(self, arms: Sequence[Arm], seeds: Sequence[int]) -> dict[str, str]:
        """Store the scores of every arm and seed. Returns why some arms failed, by their digests."""
        distinct = {arm.digest: arm for arm in arms}.values()
        runs = [(arm, seed) for arm in distinct for seed in seeds if self._load(arm, seed) is None]
        if not runs:
            return {}
        if done := len(distinct) * len(seeds) - len(runs):
            _log.info("Runs already done: %d. Left: %d", done, len(runs))
        seconds = sum(arm.seconds + _SCORING_SECONDS for arm, _ in runs)
        small = self.workers is None and seconds < SMALL_JOB_SECONDS
        largest = max(arm.memory_bytes for arm in arms)  # Each worker makes a whole run.
        processes = 1 if small else workers_that_fit(self.workers, lambda count: count * largest)
        failures: dict[str, str] = {}
        with open_scheduler(min(processes, len(runs)), self.address, public=self.public) as scheduler:
            for (arm, seed), outcome in scheduler.each(
                "Running the variants",
                attempt,
                {(arm, seed): (arm.data, arm.recipe, seed) for arm, seed in runs},
                skip=lambda run: run[0].digest in failures,
                if_killed=lambda run: TrialOutcome(failure=f"seed {run[1]}: {_KILLED}"),
            ):
                if outcome.failure:
                    failures.setdefault(arm.digest, outcome.failure)
                    continue
                content = {"format_version": _FORMAT_VERSION, "scores": outcome.scores}
                with replacing(self.folder / f"{arm.digest}-{seed}.json") as temporary:
                    owner_only(temporary).write_text(json.dumps(content), encoding="utf-8")
        return failures

    def _load(self, arm: Arm, seed: int) -> list[Score] | None:
        """None also for a file that is damaged or of another format, since a run can be done again."""
        try:
            content = json.loads((self.folder / f"{arm.digest}-{seed}.json").read_bytes())
            current = content["format_version"] == _FORMAT_VERSION
            return [Score(*row) for row in content["scores"]] if current else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None


def _criteria(settings: ExperimentFile, document: Document, arms: Sequence[Arm]) -> list[Criterion]:
    """The file's, or else the pipeline's targets, or else totals and cells everywhere."""
    geographies = dict.fromkeys(name for arm in arms for name in arm.recipe.pipeline.geographies)
    queries = dict.fromkeys(name for arm in arms for name in arm.recipe.queries.axes)
    for at, each in enumerate(settings.criteria):
        asked = ("level or overlay", each.geography, geographies), ("query", each.query, queries)
        for kind, name, valid in asked:
            if name not in valid:
                place = place_of(document, ("criteria", at))
                raise UserError(f"{place}: criteria.{at}: {unknown(kind, name, valid)}")
    first = arms[0].recipe
    ends = dict.fromkeys([first.queries.total, first.queries.detailed])
    targets = [(each.geography, each.name) for each in first.pipeline.targets if each.name in queries]
    everywhere = [(name, query) for name in first.pipeline.geographies for query in ends]
    chosen = dict.fromkeys(targets or everywhere)
    return list(settings.criteria) or [Criterion(geography=name, query=query) for name, query in chosen]


def _write(study: Study, folder: Path, confidential: bool) -> Experiment:
    marking = CONFIDENTIAL if confidential else "public input"
    tables = {RESULTS: study.results(), VARIANTS: study.variants(), MATCHES: study.matched()}
    tables = {name: table.assign(marking=marking) for name, table in tables.items()}
    warnings = [DISCLOSURE] if confidential else []
    for each in study.tried:
        if each.failure:
            warnings.append(f"The variant {each.name!r} failed: {each.failure}")
            _log.warning("%s", warnings[-1])
    with progress("Drawing the report"):
        report = report_on(study, folder.resolve().name, confidential, warnings)
        (folder / MATCHES).unlink(missing_ok=True)  # An earlier one's would outlast its methods.
        report.write(folder, {name: tables[name] for name in tables if name != MATCHES or study.matches})
    return Experiment(tables[RESULTS], tables[VARIANTS], tables[MATCHES], folder, confidential, report)
