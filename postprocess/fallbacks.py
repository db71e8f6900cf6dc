"""The unusual events of post-processing, which the manifest counts, and what they mean for a release."""

from collections.abc import Mapping

_MEANINGS = {
    "native_failed": "the native solver reached its limit of work in {}. Unless another warning follows, "
    "cvxpy finished the fit, and only time was lost",
    "cvxpy_failed": "cvxpy could not solve {}. Unless another warning follows, the native solver finished "
    "the fit, and only time was lost",
    "fit_unfinished": "least squares stopped short of its optimum in {}, so those areas' counts may have "
    "somewhat more error than the measurements allow. A less uneven privacy.split is easier to fit",
    "rounding_widened": "no rounding to the nearest whole numbers met the rules in {}, so a few records "
    "were moved between areas or cells to meet them",
    "invariants_only": "no whole table near the measurements was found that meets the crossing rules of "
    "{} at the top level. The counts that those rules tell apart come from the rules alone, and not from "
    "the measurements, so every table that is finer than an invariant may be far from the truth. Run "
    "again with fewer invariants",
}


def explain(events: Mapping[str, int]) -> list[str]:
    """A sentence for each kind of event, and then what holds regardless. Nothing if there were none."""
    sentences = []
    for name, meaning in _MEANINGS.items():
        if count := events.get(name):
            text = meaning.format(f"{count:,} {'family' if count == 1 else 'families'} of areas")
            sentences.append(f"Fallback {name}: {text}.")
    if sentences:
        sentences.append(
            "The tables still add up and meet every rule, and the privacy guarantee is unchanged."
        )
    return sentences
