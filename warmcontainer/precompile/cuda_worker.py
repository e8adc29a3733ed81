"""A process that hands fat binaries to the CUDA driver, which compiles them into its cache.

It runs as a script with no imports of ours, so that it starts in a few milliseconds. Each line
of input is a JSON list: path, offset, size, threads, and whether it is `-rdc` code. Each line of
output is an error, or empty: first one for starting the driver, then one for each module.
"""

import contextlib
import ctypes
import json
import os
import signal
import struct
import sys

_PR_SET_PDEATHSIG = 1
_CU_JIT_SPLIT_COMPILE, _CU_JIT_INPUT_FATBINARY = 34, 2
_WRAPPER_MAGIC, _WRAPPER_WITH_PARTS = 0x466243B1, 2
_EMPTY_FAT_BINARY = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 0)


def main() -> None:
    """Start the driver, then compile each module that stdin names."""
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
        path, offset, size_bytes, threads, is_relocatable = json.loads(line)
        try:
            with open(path, "rb") as library:
                library.seek(offset)
                module = library.read(size_bytes)
            if is_relocatable:
                driver.compile_for_linking(module)
            else:
                driver.compile(module, threads)
            print(file=answers)
        except OSError as error:
            print(error, file=answers)


class _Driver:
    """The CUDA driver, through ctypes."""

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

    def compile(self, fat_binary: bytes, threads: int = 1) -> None:
        """Load and unload a module, which leaves its machine code in the cache."""
        handle = ctypes.c_void_p()
        if self._has_libraries:
            split = ((ctypes.c_int * 1)(_CU_JIT_SPLIT_COMPILE), (ctypes.c_void_p * 1)(threads), 1)
            options = (*(split if threads > 1 else (None, None, 0)), None, None, 0)
            self._call("cuLibraryLoadData", ctypes.byref(handle), fat_binary, *options)
            if "CUDA_DISABLE_PTX_JIT" in os.environ:  # A miss then loads, but has no kernels.
                kernels = ctypes.c_uint()
                self._call("cuLibraryGetKernelCount", ctypes.byref(kernels), handle)
                if not kernels.value:
                    raise OSError("it is not in the cache")
            self._cuda.cuLibraryUnload(handle)
        else:
            self._call("cuModuleLoadData", ctypes.byref(handle), fat_binary)
            self._cuda.cuModuleUnload(handle)

    def compile_for_linking(self, fat_binary: bytes) -> None:
        """Compile one part of `-rdc` code.

        One part does not link alone, so the status says nothing. Its entry is stored first.
        """
        handle = ctypes.c_void_p()
        if self._has_libraries:
            # As nvcc wraps a program: the linked code, here none, then its parts.
            parts = (ctypes.c_char_p * 2)(fat_binary, None)
            linked = ctypes.create_string_buffer(_EMPTY_FAT_BINARY)
            addresses = (ctypes.addressof(linked), ctypes.addressof(parts))
            with contextlib.suppress(OSError):
                self.compile(struct.pack("<iiQQ", _WRAPPER_MAGIC, _WRAPPER_WITH_PARTS, *addresses))
        else:
            self._call("cuLinkCreate_v2", 0, None, None, ctypes.byref(handle))
            data = (_CU_JIT_INPUT_FATBINARY, fat_binary, ctypes.c_size_t(len(fat_binary)))
            self._cuda.cuLinkAddData_v2(handle, *data, None, 0, None, None)
            self._cuda.cuLinkDestroy(handle)

    def _call(self, function: str, *arguments: object) -> None:
        """Call a function of the driver. Raise OSError, with the error's name, if it fails."""
        if status := getattr(self._cuda, function)(*arguments):
            name = ctypes.c_char_p()
            if hasattr(self._cuda, "cuGetErrorName"):
                self._cuda.cuGetErrorName(status, ctypes.byref(name))
            raise OSError(f"{function} gave error {status} {(name.value or b'').decode()}".strip())


if __name__ == "__main__":
    main()
