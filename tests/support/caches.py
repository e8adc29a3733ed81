"""Small steps that many engine tests share."""

import json

RUN = ("run", "--rm", "--network=none")
WARM = ("warm", "--network=none")
"""What a command writes after this is public, and after RUN it is private."""


def write(variable, name="entry", text="compiled"):
    return ("sh", "-c", f'echo {text} > "${variable}/{name}"')


def read(variable, name="entry"):
    return ("sh", "-c", f'cat "${variable}/{name}" 2>/dev/null || echo missing')


def listed(wc, **options):
    """`cache ls`, by name."""
    caches = json.loads(wc("cache", "ls", "--json", **options).stdout)["caches"]
    return {cache["name"]: cache for cache in caches}


def repository(image):
    return image.rpartition(":")[0]
