"""The scripts and styles that widgets send to the browser. Nothing comes from a CDN."""

from __future__ import annotations

import base64
import functools
import gzip
import importlib.resources
import re
from pathlib import Path

_VIEWS = Path(__file__).parent / "views"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)


def module(entry: str) -> str:
    """One ES module, as anywidget needs, from a view and those it imports. They share a scope."""
    sources: dict[str, str] = {}

    def include(name: str) -> None:
        text = (_VIEWS / name).read_text(encoding="utf-8")
        for imported in _IMPORT.findall(text):
            include(imported)
        sources.setdefault(name, _IMPORT.sub("", text))

    include(entry)
    return "\n".join(sources.values())


def styles() -> str:
    return (_VIEWS / "views.css").read_text(encoding="utf-8")


@functools.cache
def plotly_gzip() -> bytes:
    script = importlib.resources.files("plotly") / "package_data" / "plotly.min.js"
    return gzip.compress(script.read_bytes(), compresslevel=4)


def plotly_text() -> str:
    # Not a binary buffer: nbclient keeps those in the saved notebook even after they are cleared.
    return base64.b64encode(plotly_gzip()).decode()
