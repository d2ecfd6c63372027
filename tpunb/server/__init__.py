"""The Jupyter Server handlers behind the JupyterLab sidebar."""

from __future__ import annotations

from typing import Any


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    from tpunb.server.handlers import routes

    server.web_app.add_handlers(".*$", routes(server.base_url, server.root_dir))
