"""What every command works with."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from warmcontainer.arguments.run_args import Flag
from warmcontainer.config import config_files
from warmcontainer.config.settings import Settings, SettingsLayer
from warmcontainer.engine import endpoint
from warmcontainer.engine.client import Engine
from warmcontainer.engine.reclaim import reclaim
from warmcontainer.engine.scratch import sweep
from warmcontainer.errors import UsageError, WarmcontainerError
from warmcontainer.gpu import detect
from warmcontainer.planner.facts import Machine
from warmcontainer.planner.keys import split_reference
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.root import Store


class SetupMessage(TypedDict):
    """A `Setup` as JSON, on its way to a background process."""

    store: str
    url: str
    cli: Sequence[str]
    settings: dict[str, Any]


class Setup(NamedTuple):
    """The store, the engine and the settings of one command."""

    store: Store
    engine: Engine
    settings: Settings

    @classmethod
    def load(
        cls,
        image: str = "",
        flags: Sequence[Flag] = (),
        *,
        dry: bool = False,
        cli_options: Sequence[str] = (),
    ) -> "Setup":
        """Read the settings for `image`. This touches neither the engine nor the caches."""
        store = Store.locate(read_only=dry)
        settings = config_files.load(store, image, flags)
        found = endpoint.locate(settings.engine).with_options(cli_options)
        return cls(store, Engine(found, store), settings)

    def to_message(self, *setting_keys: str) -> SetupMessage:
        """Describe this setup for a background process, with only the settings that it needs."""
        settings = {key: self.settings.with_source(key)[0] for key in setting_keys}
        url, cli = self.engine.endpoint
        return SetupMessage(store=self.store.root, url=url, cli=cli, settings=settings)

    @classmethod
    def from_message(cls, message: SetupMessage) -> "Setup":
        store = Store(message["store"])
        engine = Engine(endpoint.Endpoint(message["url"], tuple(message["cli"])), store)
        settings = Settings([SettingsLayer("run", message["settings"])])
        return cls(store, engine, settings)

    def open(self) -> "Setup":
        """Create the store if need be, and clear what killed commands left in it."""
        if not self.store.read_only and self.store.was_recreated_by_engine():
            reclaim(self.engine, self.store, self.store.root)
        sweep(self.store.open(), self.engine)
        return self

    def machine(self) -> Machine:
        """Return the host that containers run on."""
        if self.engine.info(self.store).local:
            return detect.machine(self.store)
        return Machine(remote=self.engine.endpoint.url)


def find_cache(setup: Setup, name: str) -> CacheFolder:
    """Return the existing cache that an image, a chosen name or a row of `cache ls` stands for."""
    setup.store.check()
    names = [setup.settings.name, name, split_reference(name)[0]]
    for cache in [CacheFolder(setup.store, candidate) for candidate in names if candidate]:
        if os.path.isdir(cache.path):
            return cache
    with contextlib.suppress(WarmcontainerError):
        if image := setup.engine.image(name):
            names.append(split_reference(name, image)[0])
    for cache in CacheFolder.all_in(setup.store):
        if cache.name in names:
            return cache
    raise UsageError(f"there is no cache for {name}", fix="see `warmcontainer cache ls`")
