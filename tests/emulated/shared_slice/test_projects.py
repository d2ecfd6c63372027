"""A real project: data beside the code, packages, and a tree of many leaves."""

import hashlib
import os
import zipfile

import pytest

BACKEND = """
import os, zipfile
def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    with zipfile.ZipFile(f"{wheel_directory}/proj-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("proj.pth", os.path.abspath("src"))
        wheel.writestr("proj-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: proj\\nVersion: 1\\nProvides-Extra: more\\nRequires-Dist: tiny; extra == 'more'")
        wheel.writestr("proj-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any")
        wheel.writestr("proj-1.dist-info/RECORD", "")
    return "proj-1-py3-none-any.whl"
"""


@pytest.fixture
def project(notebook, tmp_path):
    notebook.run(f"%cd -q {tmp_path}")
    yield tmp_path
    notebook.run(
        "%tpu_sync --off\n%tpu !rm -rf ./*"
    )  # the hosts' own folders, which later tests list


def make_wheel(folder, name, version):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", f"version = {version}")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{info}/RECORD", "")
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_data_is_skipped_with_one_note_and_uploaded(notebook, project):
    (code := project / "code").mkdir()
    for name in ("kept.py", "left.log", os.fsdecode(b"caf\xe9.txt")):
        (code / name).write_text("n = 1")
    (code / "data.bin").write_bytes(data := os.urandom(12 << 20))
    note = notebook.run("%tpu_sync code --exclude *.log").stderr
    assert "data.bin is 12 MiB" in note and r"caf\xe9.txt has a name" in note
    assert notebook.run("%tpu os.listdir('code')").text == "['kept.py']\n"
    assert "Uploaded 1 file: code/data.bin" in notebook.run("%tpu_upload code/*.bin").text
    digest = notebook.run("%tpu !sha256sum code/data.bin").text
    assert digest == f"{hashlib.sha256(data).hexdigest()}  code/data.bin\n"
    assert "Uploaded 4 files" in notebook.run("%tpu_upload code --to copy").text

    notebook.run("%tpu_upload code/kept.py\n%tpu_sync code --exclude kept.py")
    code.rename(project / "renamed")
    assert "the hosts keep their copy" in notebook.run("%tpu pass").stderr
    assert notebook.run("%tpu import kept; kept.n").text == "1\n"


def test_an_editable_project_with_extras_and_constraints(notebook, project):
    (project / "src").mkdir()
    (project / "src/proj.py").write_text("def f(): return 1")
    (project / "backend.py").write_text(BACKEND)
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    (project / "a b.txt").write_text("tiny<2\r\n", encoding="utf-16")
    for version in (1, 2):
        make_wheel(project, "tiny", version)
    line = (
        '%tpu_pip -e ".[more]" -c "a b.txt" --only-binary tiny --no-index -f . --no-build-isolation'
    )
    assert "%tpu_sync" in notebook.fail(line).error
    notebook.run(f"%tpu_sync\n{line}")
    assert notebook.run("%tpu import proj, tiny; proj.f(), tiny.version").text == "(1, 1)\n"
    (project / "src/proj.py").write_text("def f(): return 2")
    assert notebook.run("%tpu proj.f()").text.endswith("2\n")


def test_hashes_are_checked(notebook, project):
    digest = make_wheel(project, "hashed", 1)
    line = f"%tpu_pip --require-hashes --no-index -f {project} -r pins.txt"
    (project / "pins.txt").write_text(f"hashed==1 --hash=sha256:{'0' * 64}")
    assert "DO NOT MATCH THE HASHES" in notebook.fail(line).error
    (project / "pins.txt").write_text(f"hashed==1 \\\n  --hash=sha256:{digest}")
    assert "Installed hashed==1." in notebook.run(line).text


def test_each_leaf_of_a_sharded_tree_keeps_its_values_dtype_and_sharding(notebook):
    notebook.run(
        "import numpy as np\nkinds = [((16, 2), 'f8'), ((16, 2), 'i1'), ((32,), 'f4'), ((), 'f4')]\n"
        "tree = [np.arange(n, n + np.prod(s, dtype=int)).reshape(s).astype(d) for n in range(9) for s, d in kinds]\n"
        "%tpu specs = [P('data'), P('data'), P('data'), P()] * 9\n%tpu_push tree --sharding specs"
    )
    assert (
        notebook.run("%tpu [a.sharding.spec for a in tree] == specs, str(tree[4].dtype)").text
        == "(True, 'float32')\n"
    )
    assert (
        notebook.run("all(map(np.array_equal, tpunb.current().pull('tree'), tree))").text
        == "True\n"
    )
