"""A process that hands fat binaries to the CUDA driver, which compiles them into its cache.

It runs as a script with no imports of ours, so that it starts in a few milliseconds. Each line
of input is a JSON list of path, offset and size. Each line of output is an error, or empty:
first one for starting the driver, then one for each module.
"""

import ctypes
import json
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main() -> None:
    parent, niceness = map(int, sys.argv[1:])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A Ctrl-C is for the parent, which ends us.
    os.nice(niceness)
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # If memory runs out, lose a module and not the user's workload.
    # The driver may print, and that must not end up among the answers.
    answers = open(os.dup(1), "w", buffering=1)  # noqa: SIM115
    os.dup2(2, 1)
    try:
        driver = _Driver()
    except (OSError, AttributeError) as error:
        print(error, file=answers)
        return
    print(file=answers)
    for line in sys.stdin:
        path, offset, size_bytes = json.loads(line)
        try:
            with open(path, "rb") as library:
                library.seek(offset)
                driver.compile(library.read(size_bytes))
            print(file=answers)
        except OSError as error:
            print(error, file=answers)


class _Driver:
    def __init__(self) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)
        # Libraries, from CUDA 12 on, need no context and so next to no GPU memory.
        self._has_libraries = hasattr(self._cuda, "cuLibraryLoadData")
        if not self._has_libraries:
            device, context = ctypes.c_int(), ctypes.c_void_p()
            self._call("cuDeviceGet", ctypes.byref(device), 0)
            self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            self._call("cuCtxSetCurrent", context)

    def compile(self, fat_binary: bytes) -> None:
        handle = ctypes.c_void_p()
        if self._has_libraries:
            no_options = (None, None, 0) * 2
            self._call("cuLibraryLoadData", ctypes.byref(handle), fat_binary, *no_options)
            self._cuda.cuLibraryUnload(handle)
        else:
            self._call("cuModuleLoadData", ctypes.byref(handle), fat_binary)
            self._cuda.cuModuleUnload(handle)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._cuda, function)(*arguments):
            name = ctypes.c_char_p()
            if hasattr(self._cuda, "cuGetErrorName"):
                self._cuda.cuGetErrorName(status, ctypes.byref(name))
            raise OSError(f"{function} gave error {status} {(name.value or b'').decode()}".strip())


if __name__ == "__main__":
    main()
