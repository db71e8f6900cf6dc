"""Whether fitting and rounding lose accuracy in totals, beside an unbiased estimate that is only rounded.

    python benchmarks/small_families.py PIPELINE [--runs 200]

The pipeline needs one top area with an invariant total. The areas compared are its children.
"""

import argparse
from pathlib import Path

import numpy as np

from topdown.common.arrays import Floats
from topdown.engine import steps
from topdown.engine.driver import Measured, postprocess
from topdown.engine.simulation import Simulator
from topdown.geography.batches import Batch
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline
from topdown.postprocess.estimate.upward import Merged, total_variance


def unbiased_totals(simulator: Simulator, measured: Measured, whole: int) -> Floats:
    """Each area's total from its own subtree, plus its share by variance of what they all lack."""
    design, batched = simulator.design, simulator.batched
    kept: list[Merged] = []

    def visit(batch: Batch) -> steps.Summed:
        below = [visit(batched.batches[batch.depth + 1][number]) for number in batch.children]
        facts = measured.facts(batched.areas(batch))
        sums, known = steps.estimate(design, facts, measured.answers(batch), below)
        if batch.depth == 1 and known and isinstance(known.core, Merged):
            kept.append(known.core)
        return sums

    for batch in batched.batches[1]:
        visit(batch)
    totals = np.concatenate([each.mean.sum(axis=1) for each in kept])
    variances = np.concatenate([total_variance(design.symmetry, each.covariance) for each in kept])
    return np.asarray(totals + (whole - totals.sum()) * variances / variances.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline", type=Path)
    parser.add_argument("--runs", type=int, default=200)
    args = parser.parse_args()
    pipeline = load_pipeline(args.pipeline)
    geography = read_geography(pipeline)
    truth, ancestors = read_truth(pipeline, geography), geography.ancestors(1)
    simulator = Simulator.of(Design.of(pipeline), geography, truth)
    true, errors = np.bincount(ancestors[truth.areas], truth.counts), []
    for seed in range(1, args.runs + 1):
        measured = simulator.measured(seed)
        counts = postprocess(simulator.design, simulator.batched, measured)
        published = np.bincount(ancestors[counts.areas], counts.counts, len(true))
        unbiased = unbiased_totals(simulator, measured, truth.counts.sum()).round()
        errors.append([np.abs(each - true).mean() for each in (published, unbiased)])
    published, unbiased = np.transpose(errors)
    gaps = published - unbiased
    print(f"published {published.mean():.3f}, unbiased and rounded {unbiased.mean():.3f}")
    print(f"difference {gaps.mean():.3f} ± {gaps.std(ddof=1) / np.sqrt(len(gaps)):.3f}")


if __name__ == "__main__":
    main()
