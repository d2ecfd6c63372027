"""After an edit, what a cell holds must behave as after a fresh import, or say that it cannot."""

import ast
import importlib
import random
import sys

import pytest

from tpunb.host.kernel.reload.reloader import Reloader


class Project:
    def __init__(self, folder):
        self.folder, self.namespace = folder, {}
        self.reloader = Reloader(self.namespace, folder)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        self.reloader.note_change(path)

    def delete(self, name):
        (self.folder / name).unlink()
        self.reloader.note_change(self.folder / name)

    def run(self, code):
        self.reloader.reload()
        exec(compile(self.reloader.visit(ast.parse(code)), "cell", "exec"), self.namespace)

    def value(self, expression):
        self.reloader.reload()
        return eval(expression, self.namespace)

    def forget_modules(self):
        for name in self.reloader.own_modules():
            del sys.modules[name]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    project = Project(tmp_path)
    yield project
    project.forget_modules()


def test_a_package_keeps_its_submodules(project):
    project.write("pkg/__init__.py", "from .layers import N")
    project.write("pkg/layers.py", "N = 1")
    project.write("pkg/other.py", "M = 7")
    project.run("import pkg.other")
    project.write("pkg/layers.py", "N = 2")
    assert project.value("pkg.N, pkg.layers.N, pkg.other.M") == (2, 2, 7)


def test_a_module_that_imports_from_its_own_package_gets_new_values_and_new_names(project):
    project.write("pkg/__init__.py", "from .config import *\nfrom .model import rate")
    project.write("pkg/config.py", "RATE = 1")
    project.write("pkg/model.py", "from pkg import RATE\ndef rate(): return RATE")
    project.run("from pkg import rate")
    project.write("pkg/config.py", "RATE = 2")
    assert project.value("rate()") == 2
    project.write("pkg/config.py", "RATE = 2\nSCALE = 5")
    project.write("pkg/model.py", "from pkg import RATE, SCALE\ndef rate(): return RATE * SCALE")
    assert project.value("rate()") == 10


def test_a_module_that_an_edit_does_not_concern_keeps_its_state(project):
    project.write("pkg/__init__.py", "from . import data, model")
    project.write("pkg/util.py", "")
    project.write("pkg/data.py", "from . import util\nloaded = []")
    project.write("pkg/model.py", "N = 1")
    project.run("import pkg; pkg.data.loaded.append(1)")
    project.write("pkg/model.py", "N = 2")
    assert project.value("pkg.model.N, pkg.data.loaded") == (2, [1])


@pytest.mark.parametrize(
    "line", ["from config import *", "try: from config import RATE, STEPS\nfinally: pass"]
)
def test_imported_constants_follow_unless_a_cell_changed_them(project, line):
    project.write("config.py", "RATE, STEPS = 1, 10")
    project.run(f"{line}\nSTEPS = 3")
    project.write("config.py", "RATE, STEPS = 2, 20")
    assert project.value("RATE, STEPS") == (2, 3)


def test_a_module_that_is_deleted_and_comes_back_is_followed_again(project):
    project.write("model.py", "def n(): return 1")
    project.run("from model import n")
    project.delete("model.py")
    with pytest.raises(ModuleNotFoundError):
        project.run("import model")
    project.write("model.py", "def n(): return 2")
    assert project.value("n()") == 2


def test_an_edit_that_raises_is_tried_again_with_all_that_it_concerns(project):
    project.write("config.py", "RATE = 1")
    project.write("model.py", "from config import RATE")
    project.write("train.py", "from config import RATE\nimport model")
    project.run("import train")
    project.write("config.py", "RATE = 2")
    project.write("model.py", "from config import RATE\n1 / 0")
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            project.run("")
    project.write("model.py", "from config import RATE")
    assert project.value("train.RATE, train.model.RATE") == (2, 2)


def test_a_function_from_a_factory_takes_the_edit_or_is_named(project, capsys):
    source = "class Trainer:\n def make(self, rate, bias):\n  def step(x): return {}\n  return step, lambda: 1, lambda: 2"
    project.write("model.py", source.format("x * rate"))
    project.run("import model; step, one, two = model.Trainer().make(2, 100)")
    project.write("model.py", "\n" + source.format("x * rate + 1"))
    assert project.value("step(5), one(), two()") == (11, 1, 2)
    assert capsys.readouterr().err == ""
    project.write("model.py", source.format("x * rate + bias"))
    assert project.value("step(5)") == 11
    [warning] = capsys.readouterr().err.splitlines()
    assert "model.Trainer.make.step" in warning


def test_a_lambda_that_is_still_held_is_named_once(project, capsys):
    project.write("model.py", "RULES = [lambda: 1]")
    project.run("import model")
    project.write("model.py", "RULES = [lambda: 2]")
    project.run("rule = model.RULES[0]")
    assert capsys.readouterr().err == ""
    for n in (3, 4):
        project.write("model.py", f"RULES = [lambda: {n}]")
        project.run("")
    assert capsys.readouterr().err.count("model.<lambda> from before the edit") == 1


@pytest.mark.parametrize("seed", range(20))
def test_any_edit_gives_what_a_fresh_import_gives(project, seed):
    chance, count = random.Random(seed), 6
    ways = ["from pkg.m{0} import V as v{0}", "from . import m{0}; v{0} = m{0}.V"]
    ways += ["import pkg.m{0}; v{0} = pkg.m{0}.V", "from pkg import V{0} as v{0}"]

    def write(n):
        used = chance.sample(range(n), chance.randint(0, n))
        total = "".join(f" + v{other}" for other in used)
        lines = [chance.choice(ways).format(other) for other in used]
        project.write(f"pkg/m{n}.py", "\n".join([*lines, f"V = {chance.random()}{total}"]))

    project.write(
        "pkg/__init__.py", "\n".join(f"from .m{n} import V as V{n}" for n in range(count))
    )
    for n in range(count):
        write(n)
    project.run("import pkg")
    for _ in range(3):
        for n in chance.sample(range(count), chance.randint(1, 2)):
            write(n)
        reloaded = project.value(f"[getattr(pkg, f'V{{n}}') for n in range({count})]")
    project.forget_modules()
    assert reloaded == [getattr(importlib.import_module("pkg"), f"V{n}") for n in range(count)]


def test_choosing_another_library_function_or_class_leaves_the_first_intact(project):
    source = "import library as l\nclass Config:\n    dtype, act = l.{}, l.{}"
    project.write(
        "library.py",
        "class f32: bits = 32\nclass bf16: bits = 16\ndef relu(): return 'relu'\ndef gelu(): return 'gelu'",
    )
    project.write("model.py", source.format("f32", "relu"))
    project.run("import library, model; kept = [model.Config]")
    project.write("model.py", source.format("bf16", "gelu"))
    assert project.value("kept[0].dtype.bits, kept[0].act()") == (16, "gelu")
    assert project.value("library.f32.bits, library.relu()") == (32, "relu")


def test_a_method_may_begin_to_call_super_and_a_dataclass_may_gain_fields(project):
    source = (
        "from dataclasses import *\nclass Base:\n    def n(self): return 10\n"
        "@dataclass(slots=True)\nclass Config:\n    a: int = 1\n    {}\n"
        "class Net(Base):\n    def n(self): return {}"
    )
    project.write("model.py", source.format("", "1"))
    project.run("from model import *; net, config = Net(), Config()")
    project.write("model.py", source.format("b: list = field(default_factory=list)", "super().n()"))
    assert project.value("net.n(), isinstance(net, Net), config.a, Config().b") == (10, True, 1, [])


def test_kept_functions_follow_their_decorators_and_factories_through_many_edits(project):
    source = (
        "def twice(f): return lambda: 2 * f()\ndef make(n): return lambda: n\n"
        "@twice\ndef doubled(): return {0}\nmade = make({0})\ndef default(n={0}, *, m={0}): return n + m"
    )
    project.write("model.py", source.format(1))
    project.run("import model; kept = [model.doubled, model.made, model.default]")
    for n in (2, 3):
        project.write("model.py", source.format(n))
        assert project.value("[f() for f in kept]") == [2 * n, n, 2 * n]


def test_an_enums_members_stay_themselves(project):
    source = "import enum, types\nclass Norm(enum.Enum):\n    {}"
    project.write("model.py", source.format("RMS = 1"))
    project.run("from model import *; config = types.SimpleNamespace(norm=Norm.RMS)")
    project.run("frozen = (Norm.RMS,)")
    for members in ("RMS = 1; LAYER = 2", "RMS = 1; LAYER = 2; NONE = 3"):
        project.write("model.py", source.format(members))
        assert project.value("config.norm is Norm.RMS and frozen[0] == Norm.RMS != Norm.LAYER")
        assert project.value("{Norm.RMS: 5}[frozen[0]]") == 5
