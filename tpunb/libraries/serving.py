"""Serves a model that is sharded over a whole slice, behind one HTTP endpoint."""

from __future__ import annotations

import functools
import os
from typing import Any

from tpunb.fallback import or_warn
from tpunb.hardware.parsing import parse_shape
from tpunb.host.startup import OWNER_VARIABLE
from tpunb.host.workspace import Workspace
from tpunb.libraries.needs import library, usable_slices
from tpunb.protocol import wire


def deploy(model: Any, shape: str, *arguments: Any, name: str = "model", port: int = 8000) -> None:
    """Each host makes `model(*arguments)`, and calls it with each request's JSON, at `/name`.

    What it returns must be the same on every host, and become JSON. If Serve runs already, it
    keeps its port.
    """
    import ray

    serve = library("serve")
    from tpunb.libraries.replica import Blueprint, SliceReplica

    wanted = parse_shape(str(shape))
    is_loopback = ray.util.get_node_ip_address() == "127.0.0.1"
    serve.start(
        proxy_location="HeadOnly",
        http_options={"host": "127.0.0.1" if is_loopback else "0.0.0.0", "port": port},
    )
    delete(name)  # a rolling update would need a second slice
    usable_slices(wanted)
    build = ray.cloudpickle.dumps(functools.partial(model, *arguments))
    blueprint = Blueprint(
        name,
        str(wanted),
        build,
        os.environ[OWNER_VARIABLE],
        str(Workspace.of_this_kernel().activity),
    )
    deployment = serve.deployment(
        SliceReplica,
        max_ongoing_requests=256,
        max_constructor_retry_count=1,
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
        logging_config={"enable_access_log": False},
    )
    try:
        serve.run(deployment.bind(blueprint), name=name, route_prefix=f"/{name}")
    except BaseException:
        delete(name)
        raise
    print(wire.serving_line(_listening_port(port), f"/{name}"))


def delete(name: str = "model") -> None:
    """Ends the endpoint, and frees its slice."""
    serve = library("serve")
    if name in serve.status().applications:
        serve.delete(name)


def _listening_port(asked: int) -> int:
    with or_warn("With this Ray, the port shown is wrong if Serve was already running on another."):
        from ray.serve.context import _get_global_client  # no public name has it

        client: Any = _get_global_client()
        return int(client.http_config.port)
    return asked
