"""Write warmcontainer/cuda/gpu_names.txt: python -m tests.support.gpu_names PCI_IDS_FILE"""

import re
import sys
from collections import defaultdict
from pathlib import Path

from tests.support.images import REPO

# The compute capability of each chip. The first match counts.
CHIPS = {
    "GF1[01]0": 20,
    "GF1": 21,
    "GK10": 30,
    "GK210": 37,
    "GK": 35,
    "GM1": 50,
    "GM2": 52,
    "GP100": 60,
    "GP1": 61,
    "GV1": 70,
    "TU1": 75,
    "GA100": 80,
    "GA10[2-7]": 86,
    "AD1": 89,
    "GH1": 90,
    "GB10[02]": 100,
    "GB11": 103,
    "GB20B": 121,
    "GB20": 120,
}
NO_PRODUCT = r"(?i)sample|reserved|sku|switch|dev ?id|skinny|\bAC AD|generic|"
NO_PRODUCT += r"\bP[GH]\d{3}|grid|drive|dgx|\bOEM"


def names_in(text):
    """Spell out `GeForce GT 620M/630M` and `RTX 2000 / 2000E Ada`."""
    first, *others = (piece.strip() for piece in re.sub(r"\(.*?\)", "", text).split("/"))
    series = re.match(r"(?:[A-Za-z]+ )*", first)[0]
    others = [series + name if name[:1].isdigit() else name for name in others]
    ada = " Ada" if " Ada" in text else ""
    models = [name for name in others if re.search(r"\d(?!\d*GB)", name)]
    return [name if ada in name else name + ada for name in (first, *models)]


def main(path):
    text = Path(path).read_text()
    nvidia = re.search(r"(?ms)^10de .*?(?=^[0-9a-f]{4} )", text)[0]
    found = defaultdict(set)
    for chip, product in re.findall(r"(?m)^\t[0-9a-f]{4}  (\w+).*? \[(.*)\]", nvidia):
        arch = next((arch for start, arch in CHIPS.items() if re.match(start, chip)), None)
        is_fake = arch and arch < 50 and re.search(r"GTX? (10\d\d|750 Ti|750\b|9[5-8]0)", product)
        if arch and not is_fake and not re.search(NO_PRODUCT, product):
            for name in names_in(product):
                noise = r"(?i)\b(GeForce|Tesla|Mobile|Max-Q|Generation|Laptop|GPU|\d+GB)\b"
                found[arch].add(" ".join(re.sub(noise, "", name).strip(" -").split()))
    version = re.search(r"Version: (\S+)", text)[1]
    lines = [
        "# NVIDIA's GPUs by compute capability. tests/support/gpu_names.py derives this from",
        f"# version {version} of the PCI ID Project's list, by Martin Mares, Albert Pool and",
        "# others (3-clause BSD licence).",
        *(f"{arch}: {', '.join(sorted(names - {''}))}" for arch, names in sorted(found.items())),
    ]
    (REPO / "warmcontainer/cuda/gpu_names.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
