"""`config` and `config trust`."""

import os
from typing import Annotated, Any

import typer

from warmcontainer.cli.messages import say
from warmcontainer.cli.tables import AsJson, print_json, print_table
from warmcontainer.config import config_files
from warmcontainer.config.settings import SETTINGS
from warmcontainer.errors import UsageError
from warmcontainer.store.root import Store
from warmcontainer.text.units import format_size

app = typer.Typer()


@app.callback(invoke_without_command=True)
def show(
    ctx: typer.Context,
    image: Annotated[str, typer.Option(help="Include the settings for this image.")] = "",
    as_json: AsJson = False,
) -> None:
    """Show each setting and where its value comes from.

    Flags beat WARMCONTAINER_* variables, which beat the project's warmcontainer.yaml, which beats
    ~/.config/warmcontainer/warmcontainer.yaml. A file holds `key: value` lines for the settings
    shown, and the same per image under `images:`.
    """
    if ctx.invoked_subcommand:
        return

    store = Store.locate(read_only=True)
    settings = config_files.load(store, image)
    settings.selected_kinds()
    values = {key: settings.with_source(key) for key in SETTINGS}
    chosen = "WARMCONTAINER_HOME" if os.environ.get("WARMCONTAINER_HOME") else "default"
    values["home"] = (store.root, chosen)
    for warning in settings.warnings:
        say.warn(warning)
    if as_json:
        print_json({"settings": {k: {"value": v, "source": s} for k, (v, s) in values.items()}})
        return
    rows = [(key, _text(key, value), source) for key, (value, source) in values.items()]
    for pattern in [] if image else config_files.image_patterns(store):
        for layer in config_files.load(store, pattern).layers:
            if layer.source.endswith(f"(images: {pattern})"):
                rows += [(k, _text(k, value), layer.source) for k, value in layer.values.items()]
    print_table(("SETTING", "VALUE", "SOURCE"), rows)


def _text(key: str, value: Any) -> str:
    """Return a setting's value as the table shows it."""
    if key == "max_size":
        return format_size(value)
    if isinstance(value, bool):
        return str(value).lower()
    return (", ".join(value) if isinstance(value, list | dict) else str(value)) or "-"


@app.command()
def trust(
    path: Annotated[
        str | None, typer.Argument(help="Trust this file, and not the project's nearest one.")
    ] = None,
) -> None:
    """Let a project's file, as it is now, set warm-ups, cache names, kinds and registries."""

    path = path or config_files.project_file()
    if path is None:
        raise UsageError(
            "there is no warmcontainer.yaml here or in a folder above", fix="give the file's path"
        )
    config_files.trust(Store.locate(read_only=True), path)
    print(f"trusted {os.path.abspath(path)}")
