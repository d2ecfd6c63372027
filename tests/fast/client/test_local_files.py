import pytest

from tpunb import TpunbError
from tpunb.client.transfer import source_tree
from tpunb.client.transfer.requirements import install_request


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


def test_gitignore_is_honoured_above_and_below(tmp_path):
    write(
        tmp_path,
        {
            ".git/HEAD": "",
            ".gitignore": "\ufeff*.log\r\n/src/build/\r\n",
            "src/sub/.gitignore": "!keep.log\nsecret",
        },
    )
    names = "a.py x.log build/b.py sub/keep.log sub/secret sub/build/c.py env/pyvenv.cfg env/lib.py n.ipynb __pycache__/a.pyc"
    write(tmp_path / "src", dict.fromkeys(names.split(), ""))
    (tmp_path / "src/sub/loop").symlink_to(tmp_path / "src")
    assert sorted(source_tree.list_files(tmp_path / "src")) == [
        "a.py",
        "sub/.gitignore",
        "sub/build/c.py",
        "sub/keep.log",
    ]


def test_a_large_file_is_refused_by_name(tmp_path):
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(TpunbError, match=r"(?s)weights.bin is 1 GiB.*gitignore"):
        source_tree.list_files(tmp_path)


def test_a_requirements_file_as_editors_save_it(tmp_path):
    write(
        tmp_path,
        {
            "r.txt": "\ufeff# tools\r\noptax >= 0.2  # why\r\n\r\n-r sub/more.txt\r\n",
            "sub/more.txt": "--pre\n-f wheels\nflax==1 \\\n  --hash=sha256:0\n",
        },
    )
    request = install_request(["install", "-qU", "-r", str(tmp_path / "r.txt"), "einops"])
    assert (request.requirements, request.sources) == (
        ["optax >= 0.2", "flax==1", "einops"],
        ["--pre", "-f", "wheels"],
    )


@pytest.mark.parametrize(
    "line", ["optax>=0.2,<1 flax", "Install optax >= 0.2, < 1, flax", "optax>= 0.2 <1 , flax,"]
)
def test_packages_as_people_type_them(line):
    assert install_request(line).requirements == ["optax>=0.2,<1", "flax"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "No package"),
        ("--target / x", "does not take --target"),
        ("-e .", "%tpu_sync"),
        ("-r none.txt", "Cannot read"),
        ("x -i", "needs a value"),
    ],
)
def test_what_pip_is_not_given(line, said):
    with pytest.raises(TpunbError, match=said):
        install_request(line)
