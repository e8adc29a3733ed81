"""GPU architectures as people name them. The code calls sm_86 plain 86."""

import contextlib
import functools
import itertools
import os
import re

_KNOWN = {20, 21, 30, 32, 35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 88, 89, 90}
_KNOWN |= {100, 101, 103, 110, 120, 121}

# What gpu_names.txt lacks: families, Jetson modules, and the names of clouds.
_MORE_NAMES = """
35: K20, K40
53: Jetson Nano, Jetson TX1
62: Jetson TX2
70: Volta
72: Jetson AGX Xavier, Jetson Xavier NX
75: Turing, T4G
87: Jetson AGX Orin, Jetson Orin NX, Jetson Orin Nano
89: Ada, Ada Lovelace
90: Hopper
100: GB100
110: Jetson AGX Thor
121: DGX Spark
"""
_BRANDS = frozenset(("quadro", "rtx", "gtx", "gt", "jetson"))
_SERIES = frozenset(
    ("ada", "pro", "titan", "nvs", "cmp", "a", "v", "x", "xp", "z", "black", "pascal")
)
_FAMILIES = frozenset(
    ("nano", "volta", "xavier", "turing", "orin", "hopper", "thor", "spark", "blackwell")
)
# Memory, boards and MIG slices, which say nothing of the chip.
_DETAILS = r"\b(\d+ ?gb?|\d+g\.\d+gb|hbm\d\w*|(sxm|nvl)\d*|[vx]\d|rev\.? \w+|\d+[qabc])\b"
_JOINED_DETAIL = r"\d{1,3}gb|hbm\de?|sxm[2-6]?|[a-z]+?(?=\d|$|sxm|hbm)"


def parse_architecture(text: str) -> int:
    """Read `sm_86`, `86`, `8.6`, or a model such as `RTX 3090` or `NVIDIA A100-SXM4-80GB`."""
    lower = text.strip().lower()
    if number := re.fullmatch(r"(?:(sm|compute)[_-]?)?([1-9][0-9]?)(\.?)([0-9])[af]?", lower):
        arch = int(number[2] + number[4])
        # A GPU newer than this table is fine, but a bare 750 is more likely a model number.
        is_future = 100 <= arch < 300 and bool(number[1] or number[3])
        if arch in _KNOWN or is_future:
            return arch
    joined = re.sub(r"nvidia|geforce|tesla|[\W_]", "", lower[:200])
    if not joined.isdigit() and (name := _names_without_spaces().get(joined)):
        with contextlib.suppress(ValueError):
            return _architecture_of_model(name)
    try:
        return _architecture_of_model(text)
    except ValueError as error:
        with contextlib.suppress(ValueError):
            return _architecture_of_model(_respaced(joined))
        raise error from None


def _respaced(joined: str) -> str:
    """Return the longest model's name that the text starts with, and the details after that."""
    for length in range(len(joined), 1, -1):
        name, rest = _names_without_spaces().get(joined[:length]), joined[length:]
        if name and not re.sub(_JOINED_DETAIL, "", rest):
            return " ".join([name, *re.findall(_JOINED_DETAIL, rest)])
    return ""


@functools.cache
def _names_without_spaces() -> dict[str, str]:
    """Return the start of each model's name, with and without its brands, by its letters."""
    found = {}
    for name, _, _ in _models():
        words = re.findall(r"[a-z0-9]+", name.lower())
        for start, end in itertools.combinations(range(len(words) + 1), 2):
            if set(words[:start]) <= _BRANDS:
                found["".join(words[start:end])] = " ".join(words[start:end])
    return found


def _architecture_of_model(text: str) -> int:
    """Find the models that have each word of the name, in any order. They must agree."""
    words = _words(text[:200])
    numbers = {word for word in words if not word.isalpha()}
    fitting: list[tuple[str, int, frozenset[str]]] = []
    # People add brands that a model does not have. A bare 750 is too little to go by.
    for wanted in () if re.fullmatch(r"\W*\d{0,3}\W*", text) else (words, words - _BRANDS):
        fitting = fitting or [
            (name, arch, own)
            for name, arch, own in _models()
            if wanted and wanted <= own and numbers == {w for w in own if not w.isalpha()}
        ]
    exact = [model for model in fitting if model[2] - {"jetson"} == words - {"jetson"}]
    for models in filter(None, (fitting, exact)):
        archs = {arch for _, arch, _ in models}
        # A few models were sold with two chips of one generation. Code for the older runs on both.
        if len(archs) == 1 or (models is exact and len({arch // 10 for arch in archs}) == 1):
            return min(archs)
    problem = f"{text!r} is not a GPU architecture or a model that warmcontainer knows"
    near = [f"{name} (sm_{arch})" for name, arch, _ in fitting or _nearest(text)]
    raise ValueError(f"{problem}; the nearest are {', '.join(near[:6])}" if near else problem)


def _words(name: str) -> frozenset[str]:
    """Return the words of a name that tell models apart."""
    apart = re.sub(
        r"(rtx|gtx|gt|pro)(?=a?\d)|(?<=\d)(?=ti|super|ada|pro)|[-_()]", r"\1 ", name.lower()
    )
    words = re.sub(_DETAILS, " ", re.sub(r"\bmx ", "mx", apart)).split()
    known = _BRANDS | _SERIES | _FAMILIES
    return frozenset(word for word in words if word in known or re.search(r"\d", word))


@functools.cache
def _models() -> list[tuple[str, int, frozenset[str]]]:
    """Return each model's name, architecture and words."""
    with open(os.path.join(os.path.dirname(__file__), "gpu_names.txt")) as file:
        rows = re.findall(r"(?m)^(\d+): (.*)$", file.read() + _MORE_NAMES)
    return [(name, int(arch), _words(name)) for arch, names in rows for name in names.split(", ")]


def _nearest(text: str) -> list[tuple[str, int, frozenset[str]]]:
    from difflib import get_close_matches

    by_name = {model[0].lower(): model for model in _models()}
    typed = re.sub(r"nvidia|geforce|tesla", "", text[:100].lower()).strip()
    return [by_name[name] for name in get_close_matches(typed, by_name, n=3, cutoff=0.5)]


def format_architecture(arch: int) -> str:
    return f"sm_{arch}"
