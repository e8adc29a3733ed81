"""Write a cache image's layers: those that the registry has, as they were, and then the new."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from warmcontainer.binary.tar import NS, Member
from warmcontainer.planner import kinds
from warmcontainer.planner.keys import Part
from warmcontainer.planner.kind import Scope
from warmcontainer.store import bytecode_part
from warmcontainer.transfer import cache_image
from warmcontainer.transfer.holdings import Group, for_any_user
from warmcontainer.transfer.layer_writer import Layer, LayerWriter, Place
from warmcontainer.transfer.read_cache import Content, Outgoing

# Below the limit of every registry that we know. GHCR's is 10 GB, within ten minutes.
MAX_LAYER_BYTES = 2 << 30
# Engines allow about 125 layers. Beyond this many, the image is written afresh with few.
MAX_GROUPS = 60


class GroupLayer(NamedTuple):
    """A finished layer, with what it holds."""

    group: Group
    layer: Layer
    is_new: bool


class _OpenLayer:
    """One layer that is being written."""

    def __init__(self, stack: contextlib.ExitStack, folder: str, part: Part, old: Group | None):
        file = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, delete=False))  # noqa: SIM115
        self._writer, self._place = LayerWriter(file), Place(cache_image.path_of(part))  # type: ignore[arg-type]
        self._writer.begin_cache(self._place, is_driver=part.scope == Scope.DRIVER)
        self.part, self.old = part, old
        self.members: dict[str, Member] = {}
        self.size_bytes = 0

    def add(self, member: Member, content: Content) -> None:
        # A hit may touch a file, as it does a lock. That must not change the layer.
        if self.old:
            member = member._replace(mtime_ns=self.old.files[member.path] * NS)
        if self._writer.add_entry(self._place, member, content):
            self.members[member.path] = member
            self.size_bytes += member.size_bytes

    def finish(self, entries_so_far: dict[str, Member]) -> GroupLayer:
        """Close the layer with its key and listing. A driver layer also gets the whole index."""
        writer, path = self._writer, self._place.path
        group = Group(self.part, {name: m.mtime_ns // NS for name, m in self.members.items()})
        if self.part.scope == Scope.DRIVER:
            entries_so_far |= self.members
            writer.add_index(self._place, entries_so_far)
        if self.part.kind == kinds.BYTECODE.name:
            for name, source in bytecode_part.hook_files().items():
                writer.add_note(f"{cache_image.HOOK}/{name}", source)
        key = "".join(f"{field}={value}\n" for field, value in self.part.key)
        writer.add_note(f"{cache_image.KEYS}{path}.key", key.encode())
        listing = json.dumps(group.listing(), sort_keys=True).encode()
        writer.add_note(f"{cache_image.LISTINGS}/{group.name}", listing)
        return GroupLayer(group, writer.finish(), is_new=self.old is None)


def write_layers(
    outgoing: Outgoing, parts: Iterable[tuple[Part, Part]], old: Sequence[Group], folder: str
) -> list[GroupLayer]:
    """Write the layers for these parts, each given as it is stored and as the image lists it."""
    with contextlib.ExitStack() as stack:
        listed = {for_any_user(shown): stored for stored, shown in parts}
        old = [group for group in old if group.part in listed] if len(old) < MAX_GROUPS else []
        layers = [_OpenLayer(stack, folder, group.part, group) for group in old]
        for part, stored in listed.items():
            own = [layer for layer in layers if layer.part == part]
            home = {path: layer for layer in own if layer.old for path in layer.old.files}
            newest = None
            if not own:  # Even an empty part gets its folders.
                layers.append(newest := _OpenLayer(stack, folder, part, None))
            for member, content in outgoing.files(stored):
                if member.path in home:
                    home[member.path].add(member, content)
                    continue
                if newest is None or newest.size_bytes + member.size_bytes > MAX_LAYER_BYTES:
                    layers.append(newest := _OpenLayer(stack, folder, part, None))
                newest.add(member, content)
        driver_entries: dict[str, Member] = {}
        return [layer.finish(driver_entries) for layer in layers]


def empty_layer(folder: str) -> Layer:
    with open(os.path.join(folder, "empty"), "wb") as file:
        writer = LayerWriter(file)
        writer.add_note(f"{cache_image.LISTINGS}/none", b"")
        return writer.finish()
