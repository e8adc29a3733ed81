"""Decide what a container is given or writes that must not leave the host."""

import re

from warmcontainer.planner import kinds
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import Part

_MIN_LENGTH = 4
_MAX_PIECES = 8
_COMPOSE_SECRET = "a Compose secret"
_SECRET_NAME = re.compile(
    r"(^|_)(KEY|APIKEY|TOKEN|PASS|PW|PWD|PIN|AUTH|DSN|SALT)($|_)|SECRET|PASSW|PASSPHRASE|CREDENTIAL"
)
_NAMES_A_PLACE = re.compile(r"_(FILE|PATH|DIR|FOLDER|HOME|SOCK)$")
# These configure the GPU stack, a terminal or a locale.
_SETTING_NAME = re.compile(
    r"(NVIDIA|CUDA|CUBLAS|CUDNN|NCCL|OMP|MKL|XLA|TF_XLA|LC)_\w+|PYTORCH_(CUDA_)?ALLOC_CONF"
    r"|TORCH_(CUDA_ARCH_LIST|LOGS)|VLLM_\w+_BACKEND|PYTHON\w+|LANG|LANGUAGE|TZ|TERM|DISPLAY"
)
_SWITCH = re.compile(r"0|1|true|false|yes|no|on|off|none|null|auto", re.IGNORECASE)
_PATH = re.compile(r"(\.{0,2}|~)/[\w.@/ -]*")
_NUMERIC = re.compile(
    r"-?\d{1,6}([,;: x]\d{1,6})*|\d?\.\d{1,3}|(b?float|u?int|complex)\d+"
    r"|v?\d{1,3}(\.\d{1,3}){2,3}|sm_\d+a?"
)
# A search for such a value would keep most of a cache at home.
_COMMON_TEXT = re.compile(r".{0,5}|[a-z]{1,12}|[A-Z]{1,12}")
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
    """Return whether the container gets anything that the user has kept out of the image.

    Any variable counts, unless it is known to be a setting.
    """
    container = facts.container
    given = ((k, v) for k, v in container.env.items() if v and v != facts.image.env.get(k))
    return bool(
        container.input_mounts
        or container.volumes_from
        or container.interactive
        or container.secrets
        or not all(is_setting(name, value) for name, value in given)
    )


def holds_program(part: Part, kind_name: str) -> bool:
    """Return whether a kind in this part can hold the constants, data or source of a program."""
    kind = kinds.BY_NAME.get(kind_name)
    if kind is None or kind.holds_program or part.field("sources"):
        return True
    # Older releases kept vLLM's cache in another scope, whatever code had gone into it.
    return kind == kinds.VLLM and part.scope != kind.scope


def is_harmless(name: str, value: str) -> bool:
    """Return whether a value is a setting, or too common a text to be searched for."""
    if len(value) < _MIN_LENGTH or is_setting(name, value):
        return True
    return not _names_a_secret(name) and bool(_COMMON_TEXT.fullmatch(value))


def is_setting(name: str, value: str) -> bool:
    """Return whether a value is a switch, a small number, a path or an option of the GPU stack."""
    if _SWITCH.fullmatch(value):
        return True
    is_path = all(_PATH.fullmatch(path) for path in value.split(":") if path)
    is_known = is_path or _NUMERIC.fullmatch(value) or _SETTING_NAME.fullmatch(name.upper())
    return bool(is_known) and not _names_a_secret(name)


def masked(command: str) -> str:
    """Return a command line without the values of its options and variables that name a secret."""
    for name in re.findall(r"(?<![\w-])(--?[\w-]+ |[\w-]+=)", command):
        if _names_a_secret(name.strip("-= ").replace("-", "_")):
            command = re.sub(rf"({re.escape(name)})(?!-)('[^']*'|\S+)", r"\1***", command)
    return _URL_PASSWORD.sub(lambda match: match[0].replace(f":{match[1]}@", ":***@"), command)


def _names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.upper()) and not _NAMES_A_PLACE.search(name.upper()))


def _spellings(name: str, value: str) -> list[str]:
    """Return the texts by which a value can be known in a file, or none if it is harmless."""
    value = value.strip().strip("'\"")
    if is_harmless(name, value):
        return []
    pieces = [piece for piece in _PLAIN_PIECE.findall(value) if not is_harmless("", piece)]
    found = [value, *_URL_PASSWORD.findall(value), *sorted(pieces, key=len)[-_MAX_PIECES:]]
    return [text for text in found if len(text) >= _MIN_LENGTH]
