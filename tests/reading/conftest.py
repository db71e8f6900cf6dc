import pytest
from user_files import Country


@pytest.fixture
def country(tmp_path):
    return Country(tmp_path)
