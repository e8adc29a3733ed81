"""The variables that defeat the driver's cache."""

import re
from collections.abc import Iterable, Mapping

from warmcontainer.planner.kinds import DRIVER_MAX_BYTES


def disabling_setting(env: Mapping[str, str]) -> str:
    """Return the `NAME=VALUE` that leaves the driver with no cache at all, or nothing."""
    size = env.get("CUDA_CACHE_MAXSIZE", str(DRIVER_MAX_BYTES))
    if env.get("CUDA_CACHE_DISABLE", "0").strip() not in ("", "0"):
        return f"CUDA_CACHE_DISABLE={env['CUDA_CACHE_DISABLE']}"
    return "" if re.fullmatch(r"\s*0*[1-9][0-9]{0,19}\s*", size) else f"CUDA_CACHE_MAXSIZE={size}"


def driver_warnings(env: Mapping[str, str]) -> Iterable[str]:
    """Yield a warning for each variable that disables or shrinks the driver's cache."""
    remedy = f"remove it or set CUDA_CACHE_MAXSIZE={DRIVER_MAX_BYTES}"
    size = env.get("CUDA_CACHE_MAXSIZE", str(DRIVER_MAX_BYTES))
    if setting := disabling_setting({**env, "CUDA_CACHE_MAXSIZE": "1"}):
        yield f"{setting} turns the driver's cache off; add -e CUDA_CACHE_DISABLE=0"
    if setting := disabling_setting({"CUDA_CACHE_MAXSIZE": size}):
        yield f"{setting} is not a plain number of bytes, so the driver stores nothing; {remedy}"
    elif int(size) < DRIVER_MAX_BYTES:
        yield f"CUDA_CACHE_MAXSIZE={size} makes the driver evict entries beyond that size; {remedy}"
    if "CUDA_CACHE_MAX_SIZE" in env:
        yield "the driver ignores CUDA_CACHE_MAX_SIZE; the name is CUDA_CACHE_MAXSIZE"
