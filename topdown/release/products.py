"""A folder of several products: a release for each, and `products.json`, which lists their shares."""

import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Self, TypeVar

import pandas as pd

from topdown.common.arrays import Counts
from topdown.common.errors import CheckError
from topdown.common.files import flush, replacing, write_durably
from topdown.common.terminal import Displayed
from topdown.geography.tree import Geography
from topdown.pipeline.design import Design
from topdown.pipeline.model import PathName
from topdown.pipeline.products import PLAIN
from topdown.privacy.statement import Statement
from topdown.release.borrowing import borrow
from topdown.release.manifest import PRODUCTS, versioned
from topdown.release.reader import Release

FORMAT_VERSION = 1
_Result = TypeVar("_Result", bound=Displayed)


def read_shares(folder: Path) -> dict[str, Fraction]:
    """Each product's share of the budget, in order. There are none if the folder has no products."""
    if not (folder / PRODUCTS).is_file():
        return {}
    with versioned(folder / PRODUCTS, FORMAT_VERSION) as index:
        shares = {each["name"]: Fraction(each["share"]) for each in index["products"]}
        if sum(shares.values()) != 1 or not all(name and Path(name).stem == name for name in shares):
            raise ValueError("these are not the shares of folders")
        return shares


def write_shares(folder: Path, shares: Mapping[str, Fraction]) -> None:
    products = [{"name": name, "share": str(share)} for name, share in shares.items()]
    text = json.dumps({"format_version": FORMAT_VERSION, "products": products}, indent=1)
    with replacing(folder / PRODUCTS) as path:
        write_durably(path, f"{text}\n".encode())
        path.chmod(folder.stat().st_mode & 0o666)
    flush(folder)


def open_products(folder: PathName) -> dict[str, Release]:
    """The releases in a folder by product, in order. A plain release is the one product `PLAIN`."""
    releases = {name: Release.open(Path(folder, name)) for name in read_shares(Path(folder)) or [PLAIN]}
    if PLAIN not in releases:
        check_together(releases)
    return releases


def are_products(releases: Sequence[Release]) -> bool:
    """Whether these are all the products of one folder, in order."""
    around = releases[0].folder.resolve().parent
    return [each.folder.resolve() for each in releases] == [around / name for name in read_shares(around)]


def check_together(releases: Mapping[str, Release]) -> None:
    """Each product must rest on these very releases of the others."""
    identities = {name: release.identity for name, release in releases.items()}
    for release in releases.values():
        for tie in release.manifest.get("ties", []):
            if "product" in tie and identities.get(tie["product"]) != tie["manifest_sha256"]:
                raise CheckError(f"{release.folder} was made with another release of {tie['product']}")


@dataclass(eq=False)
class Promised(Release):
    """An earlier product that is yet to be made, as later ones see it while they can still be refused.

    It has all of a release but counts. It is given its geography and its `tied_parts` once they are known.
    """

    @classmethod
    def of(cls, folder: Path, design: Design, statement: Statement, private: bool) -> Self:
        promised = cls(folder, {"private": private, "privacy": statement})
        promised.pipeline = design.pipeline
        promised.design = design
        return promised

    @property
    def identity(self) -> str:
        return "not yet made"

    def smallest_counts(self) -> Iterator[Counts]:
        return iter(())


def check_fit(design: Design, geography: Geography, sources: Sequence[Release]) -> None:
    """Refuse a tie or a bound that does not fit its source, which may be only promised."""
    deque(borrow(design.rules, geography, sources), maxlen=0)


class ByProduct(Displayed, dict[str, _Result]):
    """What a command gives for each product."""

    def __str__(self) -> str:
        return "\n\n".join(f"== {name} ==\n{result}" for name, result in self.items())

    def _brief(self) -> tuple[str, pd.DataFrame]:
        return "\n".join(f"{name}: {result._brief()[0]}" for name, result in self.items()), pd.DataFrame()


def by_product(results: Mapping[str, _Result]) -> _Result | ByProduct[_Result]:
    return results[PLAIN] if PLAIN in results else ByProduct(results)
