"""The description of one kind of cache. `kinds.py` has the table of them."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from warmcontainer.text.enums import TextEnum

# Paths inside containers never change: Triton stores full paths, and JAX hashes its own.
ROOT = "/var/cache/warmcontainer"


class Scope(TextEnum):
    """What a kind is kept per. `keys.part_for` turns a scope into a key."""

    DRIVER = "driver"
    """Per driver version and GPU architecture."""
    TAG = "tag"
    """Per Python (or image tag, if there is none), user and GPU architecture."""
    CPU = "cpu"
    """As TAG, and per CPU model."""
    IMAGE = "image"
    """Per build, user and GPU model."""
    NATIVE = "native"
    """As IMAGE, and per CPU model."""
    DOWNLOADS = "downloads"
    """Per user only."""


class Safety(Enum):
    """Whether a cache notices that its code has changed. This decides if it is on by default."""

    CHECKED = "checked"
    """Entries are looked up by everything that they were made from. On."""
    PACKAGED = "packaged"
    """Entries are made from the library's installed sources. On, unless those may be replaced."""
    UNCHECKED = "unchecked"
    """Entries can depend on the user's code or data without noticing a change. Off."""


class Kind(NamedTuple):
    """One library's cache, and how to keep it."""

    name: str
    variable: str
    """Names the folder. Empty for a row whose folder has no variable, or that has no folder."""
    scope: Scope
    default_place: str = ""
    """Where the library caches by itself. `{home}` and `{user}` are the container user's."""
    settings: Mapping[str, str] = {}
    flag: str = ""
    """Set if `variable` holds command-line flags, of which this one names the folder."""
    needs: tuple[str, str] | None = None
    """A framework and its first version that accepts the setting. Earlier ones die of it."""
    also_read_by: tuple[str, str] | None = None
    """The same for a framework that need not be there, but reads the variable if it is."""
    opt_in: bool = False
    """Whether it is off by default for another reason than its safety."""
    frameworks: tuple[str, ...] | None = None
    """Those whose generated files keep it. None stands for all."""
    bound_to_gpu: bool = False
    """Whether an entry is an error on another GPU model, and not a miss."""
    leftovers: str = ""
    """Names the function of `store.leftovers` that finds what a killed container leaves."""
    safety: Safety = Safety.CHECKED
    compiles_models: bool = False
    """Whether a packaged kind also compiles model code of the user's, if it is given any."""
    library_only: bool = False
    """Whether a checked kind holds nothing of the user's program."""
    no_export_pattern: str = ""
    """A pattern for the start of paths that must not leave this host."""
    entry_folder: str = ""
    """A pattern for the start of paths whose files are usable only together."""
    unpacked_pattern: str = ""
    """A pattern for the start of paths that a hit writes again, from another of its files."""
    is_users_own: bool = False
    own_folder: str = ""
    """The folder that a kind of the user's names, for a program with no variable."""
    fallbacks: Mapping[str, str] = {}
    """The variables that move `default_place`, the strongest first, and its path below each."""
    subfolders: Mapping[str, str] = {}
    """More variables, each for a path below the kind's own."""
    is_relocatable: bool = False
    """Whether its entries work at any path and in any build, so that we may move them."""
    fixed_path: str = ""
    """Its path in the container, if that is not in its scope's folder. It is mounted alone."""

    @property
    def holds_program(self) -> bool:
        """Whether entries can hold the constants, data or source lines of the user's program."""
        return not self.library_only and self.safety is not Safety.PACKAGED

    @property
    def is_bound_to_hardware(self) -> bool:
        """Whether its entries can crash on another CPU or GPU model."""
        return self.scope in (Scope.CPU, Scope.NATIVE) or self.bound_to_gpu

    @property
    def path(self) -> str:
        """Its folder in the container."""
        return self.fixed_path or f"{ROOT}/{self.scope}/{self.name}"
