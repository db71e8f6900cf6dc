import numpy as np
import pytest
from user_files import RANDOM_LEVELS, Country, random_areas

from topdown.geography.overlays import off_spine_distances


def fewest_terms(geography, inside):
    """Tries adding, subtracting or leaving each upper area; smallest areas make up the rest."""
    depths = range(len(geography.levels) - 1)
    members = np.vstack(
        [np.eye(len(geography.levels[d]), dtype=int)[:, geography.ancestors(d)] for d in depths]
    )
    signs = np.indices([3] * len(members)).reshape(len(members), -1).T - 1
    return (np.abs(signs).sum(axis=1) + np.abs(inside - signs @ members).sum(axis=1)).min()


@pytest.mark.parametrize("seed", range(25))
def test_distances_match_brute_force(tmp_path, seed):
    areas = random_areas(np.random.default_rng(seed), 30).query("low < '5'")
    geography = Country(tmp_path).geography(areas, **RANDOM_LEVELS)
    ids, distances = off_spine_distances(geography, "place")
    places = np.array(geography.table["place"].to_pylist())
    assert list(distances) == [fewest_terms(geography, places == place) for place in ids.to_pylist()]


def test_an_overlay_that_holds_nothing_has_no_distances(tmp_path):
    geography = Country(tmp_path).geography("id,region,place,homes\n01001,north,,1\n")
    assert [len(part) for part in off_spine_distances(geography, "place")] == [0, 0]
