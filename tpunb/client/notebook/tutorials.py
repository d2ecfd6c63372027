"""Puts the tutorials where the user can open them."""

from __future__ import annotations

import shutil
from pathlib import Path

from tpunb.errors import TpunbError

_FOLDER = "tpunb-tutorials"
_FIRST = "01_first_slice.ipynb"


def offer_tutorials(root: Path) -> Path:
    """The first one's path below `root`. A copy that the user has is never overwritten."""
    package, root = Path(__file__).resolve().parents[2], root.resolve()
    source = package / "notebooks"
    if not source.is_dir():  # a checkout
        source = package.parent / "notebooks"
        if source.is_relative_to(root):
            return source.relative_to(root) / _FIRST
    folder = root / _FOLDER
    try:
        folder.mkdir(exist_ok=True)
        for tutorial in source.glob("*.ipynb"):
            if not (folder / tutorial.name).exists():
                shutil.copyfile(tutorial, folder / tutorial.name)
    except OSError as error:
        raise TpunbError(
            f"Cannot copy the tutorials to {folder}: {error.strerror}.",
            "Start JupyterLab in a folder that you can write to.",
        ) from None
    return Path(_FOLDER, _FIRST)
