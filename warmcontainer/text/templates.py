"""The files under templates/, and a user's replacements for them."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from warmcontainer.errors import InputError
from warmcontainer.text import text_files

MAX_BYTES = 1 << 20
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def built_in_folder() -> str:
    """Return the templates' folder: inside the package once it is installed, and else beside it."""
    inside = os.path.join(_PACKAGE, "templates")
    return inside if os.path.isdir(inside) else os.path.join(os.path.dirname(_PACKAGE), "templates")


class Templates:
    """Finds templates, the user's before the built-in ones."""

    def __init__(self, override: str | None = None) -> None:
        """A file in the folder `override` replaces the built-in one of the same name."""
        self._folders = [built_in_folder()]
        if override is not None:
            if not os.path.isdir(override):
                raise InputError(
                    f"--templates: {override} is not a folder",
                    fix=f"give a folder that holds changed copies of files from {self._folders[0]}",
                )
            self._folders.insert(0, override)

    def _find(self, *names: str) -> str | None:
        paths = (os.path.join(folder, name) for folder in self._folders for name in names)
        return next(filter(os.path.isfile, paths), None)

    def read(self, *names: str) -> str:
        """Return the text of the first of `names` that exists. Any of the user's comes first."""
        path = self._find(*names)
        if path is None:
            raise InputError(
                f"there is no template {names[-1]} in {' or '.join(self._folders)}",
                fix="correct the name, or reinstall warmcontainer",
            )
        return text_files.read_text(path, MAX_BYTES)

    def render(
        self, name: str, framework: str, filters: Mapping[str, Callable[..., str]], /, **values: Any
    ) -> str:
        """Fill in a template.

        For this template and those it includes, one in the framework's folder comes first.
        """
        import jinja2
        from jinja2.sandbox import SandboxedEnvironment

        def load(wanted: str) -> tuple[str, str, None]:
            names = (f"{framework}/{wanted}", wanted)
            return self.read(*names), self._find(*names) or wanted, None

        # Sandboxed, because the folder may come from a checkout that the user has not read.
        environment = SandboxedEnvironment(
            loader=jinja2.FunctionLoader(load),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters.update(filters)
        try:
            return environment.get_template(name).render(values)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"{error.filename}, line {error.lineno}: {error.message}",
                fix="correct the template",
            ) from error
        except Exception as error:
            # A user's template can fail in any way that Python can.
            if len(self._folders) == 1 or isinstance(error, InputError):
                raise
            raise InputError(
                f"cannot fill in {name} with the templates in {self._folders[0]}: {error}",
                fix=f"correct the template; it is given {', '.join(sorted(values))}",
            ) from error
