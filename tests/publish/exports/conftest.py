import pytest
from exported import make_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return make_release(tmp_path_factory.mktemp("exports") / "release")


@pytest.fixture(scope="session")
def seeded(tmp_path_factory):
    medians = {"attribute": "band", "levels": ["village", "region"], "share": "1/4"}
    return make_release(
        tmp_path_factory.mktemp("exports") / "seeded", 1, medians=medians, geography__align=["ward"]
    )
