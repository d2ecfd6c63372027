"""The typed, versioned messages between a client and a slice's driver."""

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
PROFILED_CELL = "tpunb cell"  # the span in a trace that covers the cell
PROFILE_FOLDER = "profile"  # in a host's folder


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
