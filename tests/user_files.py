"""A tiny country, and ways to read it with one of its files or settings changed."""

import io

import pandas as pd

from topdown.common.arrays import Counts
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_records
from topdown.pipeline.model import load_pipeline

AREAS = (
    "id,region,place,homes\n01001,north,Alton,12\n01002,north,,5\n02001,south,Bath,0\n11001,south,Bath,7\n"
)
COUNTS = "id,sex,age,n\n01001,male,7,3\n01002,female,0,1250\n11001,male,9,2\n"
COUNTED = [(0, 7, 3), (1, 10, 1250), (3, 9, 2)]
"""`COUNTS` as (area, cell, count)."""

SETTINGS = {
    "input": {"area": "id", "count": "n"},
    "geography": {
        "area": "id",
        "levels": {"region": {"column": "region"}, "county": {"prefix": 2}, "block": {"prefix": 5}},
        "overlays": ["place"],
        "size": "homes",
    },
    "attributes": {"sex": ["male", "female"], "age": {"from": 0, "to": 9}},
    "queries": {"detailed": ["sex", "age"]},
    "privacy": {"rho": 1},
}


class Country:
    """Tables are text, bytes, paths or DataFrames. In a setting's name, `__` stands for a dot."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, name, content):
        if not isinstance(content, str | bytes):
            return content
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def pipeline(self, areas=AREAS, counts=COUNTS, **settings):
        paths = {
            "geography.path": self.save("areas.csv", areas),
            "input.path": self.save("counts.csv", counts),
        }
        return load_pipeline(SETTINGS, paths | {key.replace("__", "."): to for key, to in settings.items()})

    def geography(self, areas=AREAS, **settings):
        return read_geography(self.pipeline(areas, **settings))

    def counted(self, counts=COUNTS, areas=AREAS, **settings):
        pipeline = self.pipeline(areas, counts, **settings)
        summed = Counts.join(list(read_records(pipeline, read_geography(pipeline)))).summed()
        return list(zip(*(column.tolist() for column in summed), strict=True))


def frame(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def random_areas(rng, size):
    """A ragged hierarchy by columns whose ids do not sort like the tree, with two overlays."""
    low = rng.integers(8, size=size)
    middle = rng.integers(4, size=8)[low]
    return pd.DataFrame(
        {
            "id": [f"a{number}" for number in rng.permutation(size)],
            "top": rng.integers(2, size=4)[middle].astype(str),
            "middle": middle.astype(str),
            "low": low.astype(str),
            "place": rng.choice(["", "p", "q"], size, p=rng.dirichlet([1, 1, 1])),
            "ward": rng.choice(["v", "w"], size),
        }
    )


RANDOM_LEVELS = {
    "geography__levels": {name: {"column": name} for name in ("top", "middle", "low", "id")},
    "geography__overlays": ["place", "ward"],
    "geography__size": None,
}
