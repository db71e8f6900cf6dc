"""Reading HTML reports as a browser would, and a village small enough to count by hand."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import pandas as pd
import yaml

HOSTILE = ["<script>alert(1)</script>", "=1+1", r"$\nosuch{x}$", "_x", "地区", 'a"b,\x07']


class Report(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text, self.plots = set(), [], "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(dict(attrs)["src"].split(",")[1]))
            self.plots.append({each.text.strip() for each in svg.findall(".//{*}text")})

    def handle_data(self, data):
        self.text += f"{data}\n"

    @property
    def self_contained(self):
        return "script" not in self.tags and all(link.startswith(("#", "data:")) for link in self.links)


def village(**sections):
    """Settings and DataFrames for two wards of three blocks. The town cuts across both."""
    areas = pd.DataFrame(
        {
            "id": ["a1", "a2", "a3", "b1", "b2", "b3"],
            "town": ["y", "x", "", "x", "y", "x"],
            "homes": [2, 0, 9, 200, 1, 1],
        }
    )
    rows = [("a1", "child", 2), ("a1", "adult", 3), ("a3", "adult", 21), ("b1", "child", 217)]
    rows += [("b1", "adult", 604), ("b2", "adult", 1)]
    levels = {"ward": {"prefix": 1}, "block": {"prefix": 2}}
    settings = {
        "input": {"area": "id", "count": "n"},
        "geography": {"area": "id", "levels": levels, "overlays": ["town"], "size": "homes"},
        "attributes": {"age": ["child", "adult"]},
        "queries": {"total": [], "detailed": ["age"]},
        "privacy": {"rho": "1/10"},
        "invariants": {"ward": ["total"]},
    }
    return settings | sections, {"input": pd.DataFrame(rows, columns=["id", "age", "n"]), "geography": areas}


def save(folder, settings, frames):
    """The path of a pipeline file for the same."""
    for name, frame in frames.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
        settings = settings | {name: settings[name] | {"path": f"{name}.csv"}}
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return folder / "pipeline.yaml"
