"""Decide which of the values that a container is given must not leave the host."""

import re

from warmcontainer.planner.facts import Facts

_MIN_LENGTH = 4
_MAX_PIECES = 8
_COMPOSE_SECRET = "a Compose secret"
_SECRET_NAME = re.compile(
    r"(^|_)(KEY|APIKEY|TOKEN|PASS|PWD|PIN|AUTH|DSN|SALT)($|_)|SECRET|PASSW|PASSPHRASE|CREDENTIAL"
)
_NAMES_A_PLACE = re.compile(r"_(FILE|PATH|DIR|FOLDER|HOME|SOCK)$")
# These configure the GPU stack, a terminal or a locale.
_SETTING_NAME = re.compile(
    r"(NVIDIA|CUDA|CUBLAS|CUDNN|NCCL|OMP|MKL|XLA|TF_XLA|LC)_\w+|PYTORCH_(CUDA_)?ALLOC_CONF"
    r"|TORCH_(CUDA_ARCH_LIST|LOGS)|VLLM_\w+_BACKEND|PYTHON\w+|LANG|LANGUAGE|TZ|TERM|DISPLAY"
)
_SWITCH = re.compile(r"true|false|yes|no|on|off|none|null|auto", re.IGNORECASE)
_PATH = re.compile(r"(\.{0,2}|~)/[\w.@/ -]*")
_ORDINARY = re.compile(
    r".{0,5}|-?\d{1,6}([,;: x]\d{1,6})*|[a-z]{1,12}|[A-Z]{1,12}|(b?float|u?int|complex)\d+"
    r"|v?\d{1,3}(\.\d{1,3}){2,3}|sm_\d+a?"
)
# A program may split a value into these pieces, or escape the characters between them.
_PLAIN_PIECE = re.compile(r"[A-Za-z0-9_.+/=-]{8,}")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^@\s]+)@")


def secret_values(facts: Facts) -> dict[str, str]:
    """Return each text to keep out of outgoing caches, with the name that it was given by."""
    found: dict[str, str] = {}
    for name, value in facts.container.env.items():
        if value and value != facts.image.env.get(name):
            found |= dict.fromkeys(_spellings(name, value), name)
    for text in facts.container.secrets:
        lines = [line.strip() for line in text.strip().splitlines()]
        for line in lines:
            name, equals, value = line.partition("=")
            if len(lines) == 1:
                found |= dict.fromkeys(_spellings("SECRET", line), _COMPOSE_SECRET)
            if equals and name.strip().isidentifier():
                found |= dict.fromkeys(_spellings(name.strip(), value), _COMPOSE_SECRET)
            elif not line.startswith("#"):
                found |= dict.fromkeys(_spellings("", line), _COMPOSE_SECRET)
    return found


def has_private_input(facts: Facts) -> bool:
    """Return whether the container gets anything that the user has kept out of the image."""
    container = facts.container
    return bool(
        container.input_mounts
        or container.volumes_from
        or container.interactive
        or container.secrets
        or secret_values(facts)
    )


def is_harmless(name: str, value: str) -> bool:
    """Return whether a value is a switch, small number, path or plain word, and no password."""
    name = name.upper()
    if len(value) < _MIN_LENGTH or _SWITCH.fullmatch(value):
        return True
    if _SECRET_NAME.search(name) and not _NAMES_A_PLACE.search(name):
        return False
    is_path = all(_PATH.fullmatch(path) for path in value.split(":") if path)
    return bool(_SETTING_NAME.fullmatch(name) or is_path or _ORDINARY.fullmatch(value))


def _spellings(name: str, value: str) -> list[str]:
    """Return the texts by which a value can be known in a file, or none if it is harmless."""
    value = value.strip().strip("'\"")
    if is_harmless(name, value):
        return []
    pieces = [piece for piece in _PLAIN_PIECE.findall(value) if not is_harmless("", piece)]
    found = [value, *_URL_PASSWORD.findall(value), *sorted(pieces, key=len)[-_MAX_PIECES:]]
    return [text for text in found if len(text) >= _MIN_LENGTH]
