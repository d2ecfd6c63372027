"""Lets Flax's NNX load on a JAX that has dropped a private name which Flax 0.12.12 imports."""

import sys


class Registry:
    def __contains__(self, cls):
        return sys.modules["jax"].tree_util.is_tree_node(cls)


def mend():
    from jax._src import tree_util

    vars(tree_util).setdefault("_registry", Registry())


if "tpunb.host.kernel" in " ".join(sys.orig_argv):
    mend()
