"""Bayesian lensing of the cosmic microwave background."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from fieldlens.version import __version__ as __version__

if TYPE_CHECKING:
    from fieldlens.api import *  # noqa: F403


def _load_api() -> dict[str, Any]:
    """Import the public names into this module, and return its namespace."""
    api = import_module(f"{__name__}.api")
    namespace = globals()
    for name in [*api.__all__, "__all__"]:
        namespace[name] = getattr(api, name)
    return namespace


def __getattr__(name: str) -> Any:
    """Load public names on first use, so that the command line can handle Ctrl-C before any slow import."""
    if name.isidentifier() and find_spec(f"{__name__}.{name}"):  # a subpackage, such as neural or pipeline
        return import_module(f"{__name__}.{name}")
    namespace = _load_api()
    if name not in namespace:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return namespace[name]


def __dir__() -> list[str]:
    return sorted(_load_api())
