"""From what a caller gives to a validated pipeline."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from topdown.pipeline.document import Document
from topdown.pipeline.model import Pipeline

PathName = str | PathLike[str]
PipelineSource = PathName | Mapping[str, Any]
"""The path of a pipeline file, or its content as a mapping."""


def open_document(
    pipeline: PipelineSource,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
) -> Document:
    """A DataFrame takes the place of that section's `path`, as one more override."""
    document = Document(dict(pipeline)) if isinstance(pipeline, Mapping) else Document.read(Path(pipeline))
    frames = {"input.path": input, "geography.path": geography}
    given = {key: frame for key, frame in frames.items() if frame is not None}
    return document.changed(
        {key: value for key, value in (overrides or {}).items() if key not in given} | given
    )


def load_pipeline(
    pipeline: PipelineSource,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
) -> Pipeline:
    """Read and validate a pipeline."""
    return open_document(pipeline, overrides, input, geography).validate(Pipeline)
