"""A request to a model on two hosts, beside one to a plain Serve deployment."""

import time

import requests
from harness import alternate, private_state

import tpunb

DEPLOY = """
from ray import serve
from tpunb.libraries import deploy
class Echo:
    def __call__(self, body): return body
deploy(Echo, "2x2x2 v4", name="slice")
@serve.deployment(logging_config={"enable_access_log": False})
async def plain(request): return await request.json()
serve.run(plain.bind(), name="plain", route_prefix="/plain");
"""

with (
    private_state(),
    tpunb.connect("local") as cluster,
    cluster.driver() as driver,
    requests.Session() as http,
):
    driver.ensure("2x2x2 v4")
    driver.run(DEPLOY)

    def timed(url):
        started = time.perf_counter()
        assert http.post(url, json=1).json() == 1
        return time.perf_counter() - started

    urls = {name: driver.url(name) for name in ("slice", "plain")}
    seconds = alternate(200, **{name: lambda url=url: timed(url) for name, url in urls.items()})
    print(", ".join(f"{name} {1000 * taken:.1f} ms" for name, taken in seconds.items()))
