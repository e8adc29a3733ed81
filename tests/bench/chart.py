"""Draw docs/startup.svg from the GPU benchmark's data."""

import json

from tests.support.images import REPO

DATA, CHART = REPO / "docs/gpu-benchmark.json", REPO / "docs/startup.svg"
LEFT, WIDTH, ROW = 250, 400, 30


def draw(record):
    s = record["seconds"]
    bars = {
        "docker run, every time": s["plain"],
        "first warmcontainer run": s["first_run"],
        "warm, then run": s["warm"] + s["run_after_warm"],
        "new host: import, then run": s["import"] + s["run_after_import"],
        "second warmcontainer run": s["second_run"],
        "baked image, docker run": s["baked"],
    }
    height = 50 + ROW * len(bars)
    title = f"Start of a cuBLAS 10.1 container on an {record['gpu']} with {record['cores']} cores"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" '
        'font-family="sans-serif" font-size="14" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="16" y="24" font-weight="bold">{title}</text>',
    ]
    for row, (label, seconds) in enumerate(bars.items()):
        y, length = 42 + ROW * row, max(1.5, WIDTH * seconds / s["plain"])
        lines += [
            f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="20" '
            f'fill="{"#d9480f" if row else "#868e96"}"/>',
            f'<text x="{LEFT + length + 8:.1f}" y="{y + 15}">{seconds:.1f} s</text>',
        ]
    return "\n".join([*lines, "</svg>", ""])


if __name__ == "__main__":
    CHART.write_text(draw(json.loads(DATA.read_text())))
