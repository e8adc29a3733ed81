"""Write a user's text into a generated file so that its reader gets the same text back."""

import json
import re
from collections.abc import Iterable
from typing import Any

from warmcontainer.errors import UsageError

_PLAIN = re.compile(r"[A-Za-z/][\w./@=+-]*(?::[\w./@=+-]+)*", re.ASCII)
_NOT_TEXT = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


def _checked(text: str) -> str:
    """Return the text, or raise UsageError if no file can hold it."""
    if re.search("[\0\ud800-\udfff]", text):
        raise UsageError(
            f"{text!r} is not valid UTF-8 text, so it cannot be written to a file",
            fix="rename it, or set a UTF-8 locale",
        )
    return text


def yaml_text(text: str) -> str:
    """Return a YAML value.

    One of several lines is a literal block, which the template must indent.
    """
    if _PLAIN.fullmatch(text) and text.lower() not in _NOT_TEXT:
        return text
    body = text.removesuffix("\n")
    if "\n" in body and body == body.strip() and body.replace("\n", "").isprintable():
        return f"|{'-' if body == text else ''}\n{body}"
    return yaml_line(text)


def yaml_line(text: str) -> str:
    """Return text as a quoted YAML value of one line."""
    import yaml  # `compose` uses this file too, and has no time to load it.

    quoted = yaml.dump(_checked(text), default_style='"', allow_unicode=True, width=1 << 30)
    return quoted.rstrip("\n")


def yaml_words(words: Iterable[str]) -> str:
    """Return the items of a flow sequence, without its brackets."""
    # Some parsers end a plain value at a colon inside brackets.
    return ", ".join(yaml_line(w) if re.search("[:\n]", w) else yaml_text(w) for w in words)


def yaml_data(value: Any) -> str:
    """Return text, lists and mappings as YAML of one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{yaml_words([k])}: {yaml_data(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(yaml_data, value))}]"
    return "null" if value is None else yaml_words([value])


def for_compose(text: str) -> str:
    """Escape text so that Compose does not fill variables into it."""
    return text.replace("$", "$$")


def for_kubernetes(text: str) -> str:
    """Escape text for the kubelet, which expands `$(NAME)` and halves `$$`."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def dockerfile_word(text: str) -> str:
    """Quote text for ENV, where the builder expands variables and cannot say a line break."""
    if not _checked(text).replace("\t", "").isprintable():
        raise UsageError(
            f"{text!r} holds a line break or control character, which a Dockerfile cannot state",
            fix="remove that character",
        )
    return text if _PLAIN.fullmatch(text) or text.isdigit() else f'"{_escaped(text)}"'


def dockerfile_path(text: str) -> str:
    """Quote text for COPY's JSON form, whose items are expanded too."""
    return json.dumps(dockerfile_word(text), ensure_ascii=False)


def dockerfile_argument(text: str) -> str:
    """Quote text for RUN's JSON form, which expands nothing. Its lines stay lines of the file."""
    lines = _checked(text).splitlines(keepends=True) if text.endswith("\n") else [text]
    # The builder drops a continued line that starts with `#`.
    quoted = (re.sub(r"^( *)#", r"\1\\u0023", json.dumps(line)[1:-1]) for line in lines)
    return '"' + "\\\n".join(quoted) + '"'


def _escaped(text: str) -> str:
    return re.sub(r'(["\\$])', r"\\\1", text)
