"""What a warm `warmcontainer run` costs beside the same `docker run` written by hand."""

import os
import shlex
import subprocess
from pathlib import Path

from tests.bench.folders import folder_for_stores
from tests.bench.timing import PROGRAM, Targets, interleaved, seconds
from tests.support import images


def measure(flags, rounds=40):
    image = images.busybox_image("warmcontainer-test/overhead:1")
    words = [*flags, image, "true"]
    with folder_for_stores() as folder:
        store = Path(folder, "store")
        fill = "echo entry | tee $CUDA_CACHE_PATH/0/0/1 $TRITON_CACHE_DIR/1"
        seconds([*PROGRAM, "run", *flags, image, "sh", "-c", fill], store)
        by_hand = subprocess.check_output(
            [*PROGRAM, "run", "--warm-dry-run", *words],
            env={**os.environ, "WARMCONTAINER_HOME": str(store)},
            text=True,
        )
        return interleaved(
            rounds,
            by_hand=lambda: seconds(shlex.split(by_hand)),
            ours=lambda: seconds([*PROGRAM, "run", *words], store),
        )


if __name__ == "__main__":
    medians, targets = measure(["--rm", "--network=none"]), Targets()
    print(f"by hand {medians['by_hand']:.3f} s, warmcontainer {medians['ours']:.3f} s")
    targets.check("warm run / docker run", medians["ours"] / medians["by_hand"], at_most=1.25)
    targets.exit()
