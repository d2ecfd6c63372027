"""Stands in for libtpu on a host whose TPU runtime cannot load."""


def get_library_path():
    return __file__


def configure_library_path():
    pass
