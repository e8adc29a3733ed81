"""Keep the compile caches of GPU containers warm.

The names in `__all__` are the whole public API; the submodules are not part of it.
"""

from warmcontainer.errors import WarmcontainerError

TYPE_CHECKING = False  # Importing `typing` would slow every warm start.
if TYPE_CHECKING:
    from warmcontainer.api import Plan, plan, run

__version__ = "0.4.0"
__all__ = ["Plan", "WarmcontainerError", "__version__", "plan", "run"]


def __getattr__(name: str) -> object:
    """Load a name of the API on its first use."""
    # The API needs the Docker SDK, which is too slow to import for `warmcontainer run`.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from warmcontainer import api

    return getattr(api, name)
