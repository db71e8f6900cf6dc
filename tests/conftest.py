"""No test sees the user's history of draws, or that of another test."""

import os
import secrets
import shutil
from pathlib import Path

import pytest


def _new_history(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        state = tmp_path_factory.getbasetemp() / "state" / secrets.token_hex(8)
        patch.setenv("XDG_STATE_HOME", str(state))
        yield state / "topdown"


@pytest.fixture(scope="session", autouse=True)
def _history_of_session_fixtures(tmp_path_factory):
    yield from _new_history(tmp_path_factory)


@pytest.fixture(scope="module", autouse=True)
def _history_of_module_fixtures(tmp_path_factory):
    yield from _new_history(tmp_path_factory)


@pytest.fixture(autouse=True)
def history(tmp_path_factory):
    """It knows the inputs of the releases that the module's fixtures made, but not their draws."""
    of_module = Path(os.environ["XDG_STATE_HOME"]) / "topdown"
    for folder in _new_history(tmp_path_factory):
        if of_module.exists():
            shutil.copytree(of_module, folder, ignore=shutil.ignore_patterns("draw-*"))
        yield folder
