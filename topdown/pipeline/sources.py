"""The `input` and `geography` sections: where the files are, and what their columns mean."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from topdown.pipeline.fields import FileName, Section, Source


class Input(Section):
    path: Source | None = None
    area: str | dict[str, PositiveInt]
    count: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    public: bool = False


class LevelSource(Section):
    prefix: PositiveInt | None = None
    column: str | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.prefix and self.column:
            raise ValueError("give prefix or column, not both")
        return self


class GeographySource(Section):
    path: Source | None = None
    area: str | dict[str, PositiveInt]
    levels: dict[FileName, LevelSource] = Field(min_length=1)
    overlays: tuple[str, ...] = ()
    align: tuple[str, ...] = ()
    size: str | None = None
