"""tpunb installed outside the checkout. Its dependencies come from the tests' environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
import requests

from tests.helpers import REPO, eventually, free_port

MAIN_JOB = """
import sys, tpunb
assert tpunb.__file__.startswith(sys.prefix)
with tpunb.connect("local") as cluster, cluster.reserve("2x2x2", "v4") as held:
    print(held.run("import jax; print(jax.device_count())").hosts[1].stdout, end="")
"""


def run(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job_and_offers_the_tutorials(
    source, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    clone, prefix, work = tmp_path / "clone", tmp_path / "venv", tmp_path / "work"
    shutil.copytree(REPO, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "node_modules"))
    for built in clone.glob("extension/dist/package.json"):
        built.touch()  # so that the build fetches nothing
    if source == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=clone)
        [requirement] = clone.glob("dist/*.whl")
        with zipfile.ZipFile(requirement) as wheel:
            has_sidebar = any(
                "labextensions/tpunb/package.json" in name for name in wheel.namelist()
            )
        assert has_sidebar == bool(shutil.which("npm"))
    else:
        for words in ("init -q", "add .", "-c user.name=test -c user.email= commit -qm test"):
            run("git", *words.split(), cwd=clone)
        requirement = f"git+{clone.as_uri()}"
    venv.create(prefix)
    [packages] = prefix.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    no_node = tmp_path / "bin"
    no_node.mkdir()
    (no_node / "git").symlink_to(shutil.which("git"))
    run(
        prefix / "bin/python",
        "-m",
        "pip",
        "install",
        *offline,
        requirement,
        env={**os.environ, "PATH": str(no_node)},
    )
    shutil.rmtree(clone)
    work.mkdir()

    if source == "wheel":  # pip makes the same wheel from git
        assert run(prefix / "bin/python", "-c", MAIN_JOB, cwd=work) == "8\n"

    port = free_port()
    options = ["--no-browser", f"--port={port}", "--IdentityProvider.token=t"]
    # JupyterLab looks for its own files under sys.prefix, which here has only tpunb.
    env = {**os.environ, "JUPYTERLAB_DIR": f"{sys.prefix}/share/jupyter/lab"}
    with subprocess.Popen([prefix / "bin/tpunb", "lab", *options], cwd=work, env=env) as lab:
        try:
            home = eventually(lambda: get(f"http://127.0.0.1:{port}/?token=t"))
        finally:
            lab.terminate()
    assert "/lab/tree/tpunb-tutorials/01_first_slice.ipynb" in home.headers["Location"]
    assert (work / "tpunb-tutorials/01_first_slice.ipynb").exists()


def get(url):
    try:
        return requests.get(url, allow_redirects=False, timeout=30)
    except requests.ConnectionError:
        return None
