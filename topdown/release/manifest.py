"""manifest.json: what a release is, and what it promises."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from topdown.common.errors import CheckError, UserError
from topdown.common.version import VERSION
from topdown.pipeline.model import Pipeline
from topdown.privacy.store import private_folder

FORMAT_VERSION = 3
NAME = "manifest.json"
PRODUCTS = "products.json"
"""In place of a manifest, it marks a folder that holds the releases of several products."""
Manifest = dict[str, Any]

_PACKAGES = ("numpy", "scipy", "pyarrow", "numba", "highspy", "cvxpy", "clarabel", "dask")


def public_pipeline(pipeline: Pipeline) -> dict[str, Any]:
    """The pipeline without its input and its paths. Levels and attributes are lists, which keep order."""
    hidden: Any = {"input": True, "privacy": {"ledger": {"path"}}, "geography": {"path"}}
    content = pipeline.model_dump(mode="json", exclude=hidden, exclude_none=True)
    bounds = [each[side] for each in content["constraints"] for side in ("min", "max") if side in each]
    for each in [*content["ties"], *bounds]:
        if "release" in each:
            each["release"] = Path(each["release"]).name or "earlier"
    levels = content["geography"]["levels"]
    content["geography"]["levels"] = [{"name": name, **source} for name, source in levels.items()]
    content["attributes"] = [{"name": name, **each} for name, each in content["attributes"].items()]
    return dict(json.loads(json.dumps(content)))


def restore_pipeline(public: dict[str, Any]) -> Pipeline:
    """The inverse of `public_pipeline`, as far as there is one."""
    levels = _by_name(public["geography"]["levels"])
    return Pipeline.model_validate(
        {
            **public,
            "geography": {**public["geography"], "levels": levels},
            "attributes": _by_name(public["attributes"]),
            "privacy": {**public["privacy"], "ledger": None},
        }
    )


def declared_pipeline(manifest: Manifest) -> Any:
    """The public pipeline as it was given. That of the manifest lacks any rule that had to give way."""
    return manifest.get("declared_pipeline") or manifest.get("pipeline")


def _by_name(entries: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {each["name"]: {key: value for key, value in each.items() if key != "name"} for each in entries}


def differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """The sections in which two public pipelines differ, whichever versions stored them.

    The order of keys counts where it has meaning.
    """

    def text(content: dict[str, Any], key: str) -> str:
        return json.dumps(content.get(key) or None, sort_keys=key not in ("queries", "recodes", "tables"))

    first, second = _as_stored_today(first), _as_stored_today(second)
    return [key for key in {**first, **second} if text(first, key) != text(second, key)]


def _as_stored_today(public: dict[str, Any]) -> dict[str, Any]:
    try:
        parsed = public_pipeline(restore_pipeline(public))
    except (ValueError, KeyError, TypeError, AttributeError):
        return public  # It is no pipeline, so it will differ from any that is.
    parsed["privacy"]["ledger"] = public["privacy"].get("ledger")  # Restoring drops its limit.
    return parsed


def versions() -> dict[str, str]:
    """What the tables may depend on. Linear algebra libraries round differently on other processors."""
    return {
        "topdown-dp": VERSION,
        **{package: version(package) for package in _PACKAGES},
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "processor": import_module("llvmlite.binding").get_host_cpu_name(),
    }


def read_manifest(folder: Path) -> Manifest:
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder")
    if (folder / PRODUCTS).exists():
        names = ", ".join(sorted(str(each) for each in folder.iterdir() if each.is_dir()))
        raise UserError(f"{folder} holds several products. Give the release of one: {names}")
    if not (folder / NAME).exists():
        raise CheckError(f"{folder} has no {NAME}, so it is not a finished release")
    with versioned(folder / NAME, FORMAT_VERSION) as manifest:
        return manifest


@contextmanager
def versioned(path: Path, latest: int) -> Iterator[dict[str, Any]]:
    """The content of a folder's index, which is damaged if it lacks what the block looks for."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if (found := int(content["format_version"])) > latest:
            raise UserError(
                f"{path.parent} has format version {found}; this topdown reads up to {latest}. Upgrade it"
            )
        yield content
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, ArithmeticError):
        raise CheckError(f"{path} is damaged") from None


def list_files(folder: Path) -> list[str]:
    """Everything under the folder but folders, hidden files too, as relative paths."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def release_around(path: Path) -> Path | None:
    """The release, finished or being made, that is `path` or holds it."""
    for folder in path.resolve(), *path.resolve().parents:
        finished = (folder / NAME).is_file() and (folder / "measurements").is_dir()
        if finished or (folder / PRODUCTS).is_file() or private_folder(folder).is_dir():
            return folder
    return None
