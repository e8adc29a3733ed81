"""Check cuBLAS's two single-precision products against NumPy, with no framework in between.

Name the libraries as arguments, such as `libcudart.so.9.2 libcublas.so.9.2`.
"""

import ctypes
import sys
from ctypes import byref, c_float, c_size_t, c_void_p

import numpy

runtime, cublas = map(ctypes.CDLL, sys.argv[1:])
ONE, ZERO, FLOAT = byref(c_float(1)), byref(c_float(0)), 0


def shared(rows, columns):
    """A random matrix in memory that the GPU can reach too, and its address."""
    pointer = c_void_p()
    assert runtime.cudaMallocHost(byref(pointer), c_size_t(4 * rows * columns)) == 0
    matrix = numpy.ctypeslib.as_array((c_float * (rows * columns)).from_address(pointer.value))
    matrix[:] = numpy.random.rand(rows * columns)
    return matrix.reshape(columns, rows).T, pointer


handle = c_void_p()
assert cublas.cublasCreate_v2(byref(handle)) == 0
for m, n, k in ((64, 64, 64), (27, 1536, 16), (1000, 1, 2048), (512, 512, 512)):
    for name, typed in (("cublasSgemm_v2", ()), ("cublasSgemmEx", (FLOAT,))):
        (a, at_a), (b, at_b), (c, at_c) = shared(m, k), shared(k, n), shared(m, n)
        operands = (at_a, *typed, m, at_b, *typed, k, ZERO, at_c, *typed, m)
        status = getattr(cublas, name)(handle, 0, 0, m, n, k, ONE, *operands)
        status = status or runtime.cudaDeviceSynchronize()
        print(name, m, n, k, status, "right" if numpy.allclose(c, a @ b, rtol=1e-3) else "wrong")
