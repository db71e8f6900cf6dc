"""Importing this loads all that a run needs, compiled loops included. See `processes`."""

from pathlib import Path
from tempfile import TemporaryDirectory

import distributed  # noqa: F401
from processes import Study

with TemporaryDirectory() as folder:
    Study.write(Path(folder)).run(overrides={"privacy.ledger": None}, seed=1)
