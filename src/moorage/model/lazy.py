"""Lets a package export a name whose module is imported only on its first use."""

import sys
from collections.abc import Callable
from importlib import import_module


def exports(package: str, **modules: str) -> Callable[[str], object]:
    """The package's `__getattr__`. Each keyword is a name, with its module inside the package."""

    def get(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(import_module(f"{package}.{modules[name]}"), name)
        setattr(sys.modules[package], name, value)
        return value

    return get
