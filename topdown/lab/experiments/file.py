"""The experiment file, and the variants that it stands for."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, PositiveInt, model_validator

from topdown.common.errors import UserError
from topdown.inputs.cells import with_headings
from topdown.inputs.layout import is_open, read_and_choose
from topdown.lab.experiments.methods import Method
from topdown.pipeline.document import Document, Keys
from topdown.pipeline.model import Pipeline, open_document
from topdown.reading.fields import KeyProblem, Section, repeated

MOST_VARIANTS = 500
MOST_RUNS = 10_000
_BUDGET_KEYS = ("privacy.epsilon", "privacy.rho")


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_text, value)) + "]"
    return "null" if value is None else str(value)


def _labelled(given: Any) -> dict[str, Any]:
    """A grid's values by their labels. Those in a list are their own labels."""
    if not isinstance(given, Mapping | list | tuple) or not given:
        raise ValueError(f"expected a list of values, or labels and their values, not {given!r:.80}")
    if isinstance(given, Mapping):
        return {str(label): value for label, value in given.items()}
    if (label := repeated(map(_text, given))) is not None:
        raise ValueError(f"the value {label} is repeated")
    return {_text(value): value for value in given}


def _switch(given: Any) -> Any:
    """`true` stands for the section's defaults, and `false` for none."""
    return {"true": {}, "false": None}.get(str(given).lower(), given)


def _base(given: Any) -> Any:
    if not given or isinstance(given, list):
        raise ValueError(f"expected the path of a pipeline file, not {given!r:.80}")
    return given


class Criterion(Section):
    geography: str
    query: str


class Reconstruction(Section):
    margins: tuple[tuple[str, ...], ...] = ()
    areas: PositiveInt = 500


class ExperimentFile(Section):
    version: int = Field(default=1, ge=1, le=1)
    pipeline: Annotated[Any, PlainValidator(_base)]
    set: dict[str, Any] = Field(default_factory=dict)
    variants: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    grid: dict[str, Annotated[dict[str, Any], PlainValidator(_labelled)]] = Field(default_factory=dict)
    methods: dict[str, Method] = Field(default_factory=dict)
    replicates: PositiveInt = 10
    seed: int = Field(default=1, ge=0)
    criteria: tuple[Criterion, ...] = ()
    reconstruction: Annotated[Reconstruction | None, BeforeValidator(_switch)] = None

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.replicates)

    @property
    def attack(self) -> Reconstruction | None:
        """Methods are compared on risk, unless the file says not to."""
        unsaid = bool(self.methods) and "reconstruction" not in self.model_fields_set
        return Reconstruction() if unsaid else self.reconstruction

    @model_validator(mode="after")
    def _small_enough(self) -> Self:
        variants = max(len(self.variants), 1) * math.prod(map(len, self.grid.values())) + len(self.methods)
        if variants > MOST_VARIANTS or variants * self.replicates > MOST_RUNS:
            raise ValueError(
                f"{variants:,} variants of {self.replicates:,} replicates each is past the limit of "
                f"{MOST_VARIANTS:,} variants and {MOST_RUNS:,} runs"
            )
        return self

    @model_validator(mode="after")
    def _nothing_overridden(self) -> Self:
        """A setting that the grid then replaced would be compared with itself."""
        layers: list[tuple[tuple[str, ...], Mapping[str, Any]]] = [
            (("variants", name), settings or {}) for name, settings in self.variants.items()
        ]
        for axis, values in self.grid.items():
            for place, settings in layers:
                for key, value in settings.items():
                    both_budgets = value is not None and {key, axis} == {*_BUDGET_KEYS}
                    if both_budgets or f"{key}.".startswith(f"{axis}."):
                        raise KeyProblem(f"has no effect, because the grid then sets {axis}", *place, key)
            layers.append((("grid",), {axis: values}))
        return self


@dataclass(frozen=True, eq=False)
class Variant:
    """One pipeline to try. The variants of a `series` differ only in the grid's `budget`."""

    name: str
    series: str
    budget: str
    grid: Mapping[str, str]
    pipeline: Pipeline
    place: str
    """Where the file defines it, for messages."""
    method: Method | None = None
    """What protects the pipeline's tables in place of topdown."""


def place_of(document: Document, *keys: Keys) -> str:
    """The file, and the line of each of these keys that came from it, for messages."""
    lines = [f"line {document.lines[key]}" for key in keys if key in document.lines]
    return ", ".join([document.name, *lines])


def expand(file: ExperimentFile, document: Document, overrides: Mapping[str, Any]) -> list[Variant]:
    """Every named variant at every point of the grid, each a valid pipeline, and then the other methods."""
    if isinstance(file.pipeline, Mapping):
        base = Document(dict(file.pipeline), f"{document.name}: pipeline", document.folder)
    else:
        base = open_document(document.folder / file.pipeline)
    base = replace(base, folder=base.folder.absolute())  # Workers open tied releases from elsewhere.
    if clashes := sorted(overrides.keys() & file.grid.keys()):
        raise UserError(
            f"setting {clashes[0]} has no effect, because the grid of {document.name} then sets it"
        )
    base = _changed(_changed(base, file.set), overrides)
    variants = [
        _variant(file, document, base, named, dict(zip(file.grid, labels, strict=True)))
        for named, *labels in itertools.product(file.variants or [""], *file.grid.values())
    ]
    for name, method in file.methods.items():
        place = f"{place_of(document, ('methods', name))}: method {name!r}"
        if any(name == variant.series for variant in variants):
            raise UserError(f"{place}: a variant has that name too")
        variants.append(Variant(name, name, "", {}, variants[0].pipeline, place, method))
    if (twice := repeated(variant.name for variant in variants)) is not None:
        raise UserError(f"{document.name}: two variants would be named {twice!r}; label them differently")
    return variants


def _variant(
    file: ExperimentFile, document: Document, base: Document, named: str, point: Mapping[str, str]
) -> Variant:
    """The `named` variant at a `point` of the grid, which has a label for each of its keys."""
    endings = [key.rpartition(".")[2] for key in point]
    settings = {
        key: f"{ending if endings.count(ending) == 1 else key}={point[key]}"
        for key, ending in zip(point, endings, strict=True)
    }
    budget = "".join(settings.pop(key, "") for key in _BUDGET_KEYS)
    series = ", ".join(filter(None, [named, *settings.values()]))
    name = ", ".join(filter(None, [series, budget])) or "base"
    place = f"{place_of(document, ('variants', named), *(('grid', key) for key in point))}: variant {name!r}"
    try:
        base = _changed(base, file.variants.get(named) or {})
        for key, label in point.items():
            base = _changed(base, {key: file.grid[key][label]})
        pipeline = with_headings(base.validate(Pipeline))
        if is_open(pipeline):
            pipeline = read_and_choose(pipeline)[0]
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    return Variant(name, series or "base", budget, point, pipeline, place)


def _changed(document: Document, settings: Mapping[str, Any]) -> Document:
    """A budget that is given as ε takes the place of one given as ρ, and the reverse."""
    if any(settings.get(key) is not None for key in _BUDGET_KEYS):
        document = document.changed(dict.fromkeys(_BUDGET_KEYS))
    return document.changed(settings)
