"""GPU architectures as people name them. The code calls sm_86 plain 86."""

import re

_KNOWN = {20, 21, 30, 32, 35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 88, 89, 90}
_KNOWN |= {100, 101, 103, 110, 120, 121}

# Patterns over a name in lower case with one space between its words. The first match wins.
_MODELS = (
    (121, r"gb10|(dgx )?spark"),
    (120, r"rtx 50[5-9]0|rtx pro \d{3,4}"),
    (110, r"(agx )?thor"),
    (103, r"g?b300"),
    (100, r"g?b[12]00"),
    (90, r"g?h200|h[18]00|h20|hopper"),
    (89, r"l40s?|l4|l20|rtx 40[5-9]0|rtx \d{3,4} (sff )?ada|ada"),
    (87, r"(agx )?orin"),
    (86, r"a10g?|a16|a40|a2|rtx 30[5-9]0|(rtx )?a([2456]000|[45]500)"),
    (80, r"a[18]00|a30"),
    (75, r"t4g?|rtx 20[678]0|gtx 16[356]0|titan rtx|quadro rtx [4568]000|turing"),
    (72, r"(agx )?xavier"),
    (70, r"g?v100s?|titan v|volta"),
    (62, r"tx2"),
    (61, r"p40?|p[2456]000|gtx 10[5-8]0|titan xp"),
    (60, r"g?p100"),
    (53, r"nano|tx1"),
    (52, r"m[46]0|gtx 9[5-8]0"),
    (50, r"m10|gtx 750"),
    (37, r"k80"),
    (35, r"k[24]0[cmx]?|gtx 780"),
)
_BRANDS = r"\b(nvidia|geforce|tesla|jetson|quadro(?! rtx [4568]000))\b"


def parse_architecture(text: str) -> int:
    """Read `sm_86`, `86`, `8.6`, or a model such as `RTX 3090` or `NVIDIA A100-SXM4-80GB`."""
    lower = text.strip().lower()
    if number := re.fullmatch(r"(?:(sm|compute)[_-]?)?([1-9][0-9]?)(\.?)([0-9])[af]?", lower):
        arch = int(number[2] + number[4])
        # A GPU newer than this table is fine, but a bare 750 is more likely a model number.
        is_future = 100 <= arch < 300 and bool(number[1] or number[3])
        if arch in _KNOWN or is_future:
            return arch
    words = re.sub(r"(rtx|gtx)(?=a?\d)|(?<=\d)(?=ti|super)|[-_]", r"\1 ", lower)
    words = " ".join(re.sub(_BRANDS, "", words).split())
    for arch, pattern in _MODELS:
        if any(re.match(rf"({pattern})( |$)", name) for name in (words, *_with_series(words))):
            return arch
    raise ValueError(f"{text!r} is not a GPU architecture or a model that warmcontainer knows")


def _with_series(words: str) -> tuple[str, ...]:
    """Return a bare model number with each series before it, since people say 3090 for the RTX
    3090.
    """
    return (f"rtx {words}", f"gtx {words}") if re.match(r"\d{4}\b", words) else ()


def format_architecture(arch: int) -> str:
    return f"sm_{arch}"
