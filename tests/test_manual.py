"""Every example in the manual runs on the files that ship, and every link leads somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PAGES = [ROOT / "CHANGELOG.md", ROOT / "data" / "README.md", ROOT / "benchmarks" / "README.md"]
BLOCK = re.compile(r"^```(\w*)(?: title=(\S+))?\n(.*?)^```$", re.M | re.S)
INSTALLING = re.compile(r"^(make|pip|python3 -m venv|\. ) ?.*\n", re.M)  # .ci/run tries these.


def each_page(keep=lambda blocks: True):
    pages = [page for page in PAGES + OTHER_PAGES if keep(BLOCK.findall(page.read_text(encoding="utf-8")))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page()
def test_links_lead_to_files_and_headings_that_exist(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    broken = []
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", text):
        target = page.parent / path if path else page
        if not target.exists() or (heading and heading not in anchors(target)):
            broken.append(f"{path}#{heading}")
    assert broken == []


@each_page()
def test_each_block_is_run_or_parsed_or_plain_text(page):
    for language, _, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        assert language in ("sh", "python", "yaml", "csv", "text")
        if language == "yaml":
            assert isinstance(yaml.safe_load(text), dict | list)


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("name", ["architecture.md", "privacy.md"])
def test_the_source_files_that_a_page_names_exist(name):
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs" / name).read_text(encoding="utf-8"))
    assert paths
    existing = [path for path in paths if (ROOT / "topdown" / path).exists() or (ROOT / path).exists()]
    assert paths == existing


def test_the_manual_is_short_enough_to_finish():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) <= 25_000


@pytest.mark.slow
@each_page(lambda blocks: any(language in ("sh", "python") for language, _, _ in blocks))
def test_a_pages_examples_run_in_order(page, tmp_path):
    for name in "data", "examples":
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pipeline.yaml", tmp_path)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = ""
    for language, title, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if title:
            (tmp_path / title).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / title).write_text(text, encoding="utf-8")
        elif language in ("sh", "python"):
            # A Python block goes on from the ones before it.
            script += text if language == "python" else ""
            command = (
                ["bash", "-ec", INSTALLING.sub("", text)]
                if language == "sh"
                else [sys.executable, "-c", script]
            )
            done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, f"{text}\n{done.stderr}"
