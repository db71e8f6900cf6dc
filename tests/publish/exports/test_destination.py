import shutil
import signal
import subprocess
import sys

import pytest

from topdown.cli.entry import main
from topdown.common.errors import CheckError, UserError
from topdown.publish.export import export


@pytest.mark.parametrize(
    ("format", "existing", "out"),
    [
        ("xlsx", "t.xlsx", "t.xlsx"),
        ("microdata", "t.csv.methods.txt", "t.csv"),
        ("csv", "t/mine.txt", "t"),
        ("csv", "t", "t"),
    ],
)
def test_a_users_file_is_never_overwritten(release, tmp_path, format, existing, out):
    (tmp_path / existing).parent.mkdir(exist_ok=True)
    (tmp_path / existing).write_text("mine")
    with pytest.raises(UserError, match=r"exists|is a file, not a folder"):
        export(release, tmp_path / out, format=format)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_nothing_is_written_inside_a_release(release, seeded, tmp_path):
    (tmp_path / "link").symlink_to(release / "counts")
    for out in release / "t.xlsx", seeded / "new" / "t", tmp_path / "link" / "t":
        with pytest.raises(UserError, match="is inside the release"):
            export(release, out, format="xlsx")
        assert not out.exists()


def test_a_damaged_release_fails_its_check_and_leaves_nothing(release, tmp_path):
    copy = shutil.copytree(release, tmp_path / "copy")
    next((copy / "counts" / "village.parquet").iterdir()).write_bytes(b"damaged")
    with pytest.raises(CheckError, match="does not match its hash"):
        export(copy, tmp_path / "people.csv", format="microdata")
    assert list(tmp_path.iterdir()) == [copy]


def test_what_a_killed_export_left_does_not_block_the_next(release, tmp_path):
    (tmp_path / ".unfinished-1").mkdir()
    assert [path.name for path in export(release, tmp_path, format="xlsx").iterdir()] == ["tables.xlsx"]


KILLED_BEFORE_DELIVERY = """
import os, signal, sys
from topdown.cli.entry import main

def kill(event, arguments):
    if event == "os.rename" and "public" in os.fspath(arguments[1]).split(os.sep):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
main(sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("command", "out", "files"),
    [("export --format microdata", "public", 4), ("tabulate --geography region", "public/t.csv", 1)],
)
def test_a_killed_command_leaves_nothing_to_publish_and_can_run_again(release, tmp_path, command, out, files):
    public = tmp_path / "public"
    public.mkdir()
    arguments = [*command.split(), str(release), "--out", str(tmp_path / out)]
    killed = subprocess.run([sys.executable, "-c", KILLED_BEFORE_DELIVERY, *arguments], check=False)
    assert killed.returncode == -signal.SIGKILL and not list(public.iterdir())
    assert main(arguments) == 0
    assert list(tmp_path.iterdir()) == [public] and len(list(public.iterdir())) == files


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("--format xlsx --out t.csv", "a file ending in .xlsx"),
        ("--format microdata --out t --tables t.yaml", "--tables goes with --format csv or xlsx"),
        ("--format csv --out t --housing h", "--housing goes with --format pl94"),
        ("--format csv --out t --tables t.yaml", "t.yaml: No such file"),
        ("--format ppmf --out t", "a PPMF needs gq_type (0 to 7)"),
        ("--format pl94 --out t", "gives none of P1"),
    ],
)
def test_wrong_options_are_explained(release, tmp_path, monkeypatch, capsys, options, problem):
    monkeypatch.chdir(tmp_path)
    assert main(["export", str(release), *options.split()]) == 2
    assert problem in capsys.readouterr().err and not list(tmp_path.iterdir())
