"""The list of trusted modules in docs/privacy.md stays true."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_every_listed_module_exists_and_every_privacy_module_is_listed():
    section = (ROOT / "docs" / "privacy.md").read_text(encoding="utf-8").split("## Trusted modules")[1]
    rows = [line for line in section.split("\n## ")[0].splitlines() if line.startswith("|")]
    listed = {ROOT / "topdown" / name for name in re.findall("`(.+?)`", "".join(rows))}
    assert [path for path in listed if not path.exists()] == []
    assert set((ROOT / "topdown" / "privacy").glob("[a-z]*.py")) <= listed
