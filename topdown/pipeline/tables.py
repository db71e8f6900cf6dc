"""The `tables` section: what `export` publishes."""

from topdown.pipeline.fields import Section
from topdown.schema import Schema


class Table(Section):
    by: tuple[str, ...] = ()

    def check(self, schema: Schema, geographies: list[str]) -> None:
        """Raise a `UserError` for a name that the pipeline does not define."""
        schema.margin(self.by)
