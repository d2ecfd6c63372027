"""What `?` shows for each public name."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap

import pydantic
import pytest
from IPython.core.magic import Magics

import tpunb
from tpunb import libraries
from tpunb.client.cells import RunningCell
from tpunb.client.notebook.arguments import PARSERS
from tpunb.magics import commands

FOR_THE_MAGICS = {"ask", "relay_comms", "rejoin", "read_metrics", "follow_in_background", "catch_up", "prepare", "launch", "finish", "read_curves", "read_series", "send_unwatched", "result_so_far"}  # fmt: skip

PUBLIC = {name: getattr(module, name) for module in (tpunb, libraries) for name in module.__all__}
for owner in [*filter(inspect.isclass, PUBLIC.values()), RunningCell]:
    for name, member in inspect.getmembers(owner):
        is_ours = inspect.isfunction(member) or isinstance(member, property)
        is_ours &= not hasattr(pydantic.BaseModel, name)
        if is_ours and not name.startswith("_") and name not in FOR_THE_MAGICS:
            PUBLIC[f"{owner.__name__}.{name}"] = member

MAGICS = {}
for found in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
    for _, owner in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
        if issubclass(owner, Magics) and owner is not Magics:
            for kind, prefix in (("line", "%"), ("cell", "%%")):
                MAGICS |= {prefix + n: getattr(owner, m) for n, m in owner.magics[kind].items()}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_explains_its_parameters_and_has_an_example(name):
    member = PUBLIC[name]
    text, _, example = inspect.cleandoc(member.__doc__ or "").partition("\nExample:\n")
    assert text
    if isinstance(member, property):
        return
    if inspect.isfunction(member) or dataclasses.is_dataclass(member):  # tpunb makes the others
        for parameter in inspect.signature(member).parameters.keys() - {"self"}:
            assert re.search(rf"^ +\**{parameter}: ", text, re.MULTILINE), parameter
    assert example.strip()
    compile(textwrap.dedent(example), name, "exec")


@pytest.mark.parametrize("name", MAGICS)
def test_a_magic_gives_its_usage_its_flags_and_an_example(name):
    text, _, example = inspect.cleandoc(MAGICS[name].__doc__ or "").partition("\nExample:\n")
    assert text.split()[:1] == [name]
    assert name in example.split()
    if name not in ("%tpu_pip", "%%local"):  # these register no parser on import
        flags = PARSERS["%%tpu" if name == "%tpu" else name].flags()
        assert set(flags) <= set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))
