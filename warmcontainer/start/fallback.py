"""What `run`, Compose and the Python API do if a container's cache cannot be set up."""

import contextlib
import os
from collections.abc import Sequence

from warmcontainer.arguments.run_args import Flag
from warmcontainer.config.settings import Settings, environment_layers, flag_layers
from warmcontainer.errors import UsageError, in_words
from warmcontainer.system import trace
from warmcontainer.text.reporter import Reporter


class Fallback:
    """Ends its block with one warning whatever went wrong, even a fault of ours.

    The caller then goes on with the user's own container. With `strict`, the error is raised.
    """

    def __init__(self, flags: Sequence[Flag], say: Reporter) -> None:
        layers, self._say = flag_layers(flags), say
        with contextlib.suppress(UsageError):  # `Setup.load` meets a wrong variable again.
            layers += environment_layers(os.environ)
        self.settings = Settings(layers)
        """Set this once the config files have been read. These count even if they cannot be."""

    def __enter__(self) -> "Fallback":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        trace.failure(error)
        if not self.settings.strict:
            self._say.warn(f"running without a cache: {in_words(error)}")
        return not self.settings.strict
