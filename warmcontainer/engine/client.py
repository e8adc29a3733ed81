"""The engine, as the rest of the program sees it."""

from warmcontainer.engine import platforms
from warmcontainer.engine.calls import Calls
from warmcontainer.planner.facts import Image
from warmcontainer.store.root import Store


class Engine(Calls):
    """To describe an image, this may have to create a container of it."""

    def image(self, reference: str, platform: str = "") -> Image | None:
        """Return an image, or None if the engine lacks it for that platform.

        `reference` may be an `Image.id`.
        """
        reference, _, within = reference.partition("#")
        platform, usual = within or platform, self._inspect_image(reference)
        if not usual or not (wanted := platforms.parse(platform)):
            return usual
        found = self._inspect_image(reference, platform) or usual
        if found.architecture != wanted["architecture"]:
            return None
        return usual if found.build == usual.build else found._replace(id=f"{usual.id}#{platform}")

    def _inspect_image(self, reference: str, platform: str = "") -> Image | None:
        details = self.call("GET", f"/images/{reference}/json", platforms.query(platform))
        if not isinstance(details, dict) or "Id" not in details:
            return None
        if not (details.get("Architecture") or (details.get("RootFS") or {}).get("Layers")):
            from warmcontainer.engine.incomplete_images import missing_details

            store = self._store or Store.locate(read_only=True)
            if (missing := missing_details(self, store, f"{details['Id']}#{platform}")) is None:
                return None
            details |= missing
        return Image.from_inspect(details)
