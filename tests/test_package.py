"""What an installed copy holds, and what it offers."""

import tomllib
from pathlib import Path

import topdown

ROOT = Path(__file__).resolve().parents[1]


def test_every_subpackage_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    rooms = [path.parent for path in (ROOT / "topdown").glob("*/__init__.py")]
    folders = [path.parent for room in rooms for path in room.rglob("__init__.py")]
    found = [".".join(folder.relative_to(ROOT).parts) for folder in folders]
    assert sorted(listed) == sorted(["topdown", *found])


def test_every_public_name_is_documented_and_no_module_hides_it():
    manual = (ROOT / "docs" / "python.md").read_text()
    for name in topdown.__all__:
        assert callable(getattr(topdown, name)) and getattr(topdown, name).__doc__
        assert f"`{name}" in manual
        assert not list((ROOT / "topdown").glob(f"{name}.py")) and not (ROOT / "topdown" / name).exists()
