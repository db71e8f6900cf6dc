"""The experiment file, and the variants that it stands for."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainValidator, PositiveInt, model_validator

from topdown.common.errors import UserError
from topdown.inputs.cells import with_headings
from topdown.inputs.layout import is_open, read_and_choose
from topdown.lab.experiments.methods import MethodSettings
from topdown.pipeline.document import Document
from topdown.pipeline.model import Pipeline, open_document
from topdown.reading.fields import KeyProblem, Section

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
    label, times = Counter(map(_text, given)).most_common(1)[0]
    if times > 1:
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
    methods: dict[str, MethodSettings] = Field(default_factory=dict)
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
    method: MethodSettings | None = None
    """What protects the pipeline's tables in place of topdown."""


class _GridChoice(NamedTuple):
    """A named variant, whose `key` is empty, or one value of a key of the grid."""

    key: str
    label: str
    name: str
    settings: Mapping[str, Any]
    line: int | None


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
        _variant(base, document.name, choices) for choices in itertools.product(*_axes(file, document))
    ]
    for name, method in file.methods.items():
        line = document.lines.get(("methods", name))
        source = f"{document.name}, line {line}" if line else document.name
        place = f"{source}: method {name!r}"
        if any(name == variant.series for variant in variants):
            raise UserError(f"{place}: a variant has that name too")
        variants.append(Variant(name, name, "", {}, variants[0].pipeline, place, method))
    name, times = Counter(variant.name for variant in variants).most_common(1)[0]
    if times > 1:
        raise UserError(f"{document.name}: two variants would be named {name!r}; label them differently")
    return variants


def _axes(file: ExperimentFile, document: Document) -> list[list[_GridChoice]]:
    named = [
        _GridChoice("", name, name, settings or {}, document.lines.get(("variants", name)))
        for name, settings in file.variants.items()
    ]
    axes = [named] if named else []
    endings = [key.rpartition(".")[2] for key in file.grid]
    for (key, values), ending in zip(file.grid.items(), endings, strict=True):
        short = ending if endings.count(ending) == 1 else key
        line = document.lines.get(("grid", key))
        axes.append(
            [_GridChoice(key, label, f"{short}={label}", {key: v}, line) for label, v in values.items()]
        )
    return axes


def _variant(base: Document, source: str, choices: Sequence[_GridChoice]) -> Variant:
    series = ", ".join(each.name for each in choices if each.key not in _BUDGET_KEYS)
    budget = "".join(each.name for each in choices if each.key in _BUDGET_KEYS)
    name = ", ".join(filter(None, [series, budget])) or "base"
    lines = [f"line {each.line}" for each in choices if each.line]
    place = f"{', '.join([source, *lines])}: variant {name!r}"
    try:
        for choice in choices:
            base = _changed(base, choice.settings)
        pipeline = with_headings(base.validate(Pipeline))
        if is_open(pipeline):
            pipeline = read_and_choose(pipeline)[0]
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    grid = {each.key: each.label for each in choices if each.key}
    return Variant(name, series or "base", budget, grid, pipeline, place)


def _changed(document: Document, settings: Mapping[str, Any]) -> Document:
    """A budget that is given as ε takes the place of one given as ρ, and the reverse."""
    if any(settings.get(key) is not None for key in _BUDGET_KEYS):
        document = document.changed(dict.fromkeys(_BUDGET_KEYS))
    return document.changed(settings)
