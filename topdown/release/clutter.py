"""Files that a desktop leaves in any folder that it shows or copies. No command reads them."""

import logging
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from topdown.common.terminal import printable

_MACOS = (".ds_store", "._*", ".localized", "icon\r")
_WINDOWS = ("thumbs.db", "ehthumbs.db", "desktop.ini", "*:zone.identifier")
_KDE = (".directory",)


def is_clutter(path: Path) -> bool:
    named = any(fnmatchcase(path.name.lower(), each) for each in (*_MACOS, *_WINDOWS, *_KDE))
    return named and path.is_file() and not path.is_symlink()


def pass_over_clutter(folder: Path, names: Iterable[str]) -> set[str]:
    """These files of the folder without the clutter, of which the user is told."""
    found = set(names)
    if clutter := sorted(name for name in found if is_clutter(folder / name)):
        logging.getLogger("topdown").warning(
            "Passed over %s%s in %s. A desktop leaves such files. They are not the release's and are not "
            "checked, so leave them out when you publish.",
            printable(clutter[0]),
            f" and {len(clutter) - 1} more" if clutter[1:] else "",
            folder,
        )
    return found.difference(clutter)
