"""Try each of cuDNN 7's forward algorithms against NumPy, with no framework in between.

Prints JSON: the wrong ones, and how often each is the choice of cuDNN's two heuristics.
"""

import collections
import ctypes
import itertools
import json
from ctypes import byref, c_float, c_int, c_size_t, c_void_p

import numpy

runtime, cudnn = ctypes.CDLL("libcudart.so.10.1"), ctypes.CDLL("libcudnn.so.7")
WORKSPACE_BYTES = c_size_t(1 << 30)


def create(kind):
    made = c_void_p()
    assert getattr(cudnn, "cudnnCreate" + kind)(byref(made)) == 0
    return made


def on_gpu(size_bytes):
    pointer = c_void_p()
    assert runtime.cudaMalloc(byref(pointer), c_size_t(size_bytes)) == 0
    return pointer


def copy(to, source, size_bytes):
    assert runtime.cudaMemcpy(to, source, c_size_t(size_bytes), 4) == 0


def describe(batch, channels, side, filters, window):
    x, y = create("TensorDescriptor"), create("TensorDescriptor")
    w, convolution = create("FilterDescriptor"), create("ConvolutionDescriptor")
    cudnn.cudnnSetTensor4dDescriptor(x, 0, 0, batch, channels, side, side)
    cudnn.cudnnSetTensor4dDescriptor(y, 0, 0, batch, filters, *[side - window + 1] * 2)
    cudnn.cudnnSetFilter4dDescriptor(w, 0, 0, filters, channels, window, window)
    cudnn.cudnnSetConvolution2dDescriptor(convolution, 0, 0, 1, 1, 1, 1, 1, 0)
    return x, w, convolution, y


handle, workspace = create(""), on_gpu(WORKSPACE_BYTES.value)
x, w = (numpy.random.rand(*shape).astype("f") for shape in ((8, 16, 32, 32), (32, 16, 3, 3)))
wanted = sum(
    numpy.einsum(
        "nchw,kc->nkhw", x[:, :, row : row + 30, column : column + 30], w[:, :, row, column]
    )
    for row, column in itertools.product(range(3), repeat=2)
)
found = {"right": [], "wrong": [], "untouched": []}
for algorithm in range(8):
    y = numpy.full(wanted.shape, -1, "f")
    x_at, w_at, y_at = places = [on_gpu(array.nbytes) for array in (x, w, y)]
    for number, array in enumerate((x, w, y)):
        copy(places[number], c_void_p(array.ctypes.data), array.nbytes)
    x_is, w_is, convolution, y_is = describe(8, 16, 32, 32, 3)
    inputs = (byref(c_float(1)), x_is, x_at, w_is, w_at, convolution, algorithm)
    outputs = (workspace, WORKSPACE_BYTES, byref(c_float(0)), y_is, y_at)
    if cudnn.cudnnConvolutionForward(handle, *inputs, *outputs) == 0:
        copy(c_void_p(y.ctypes.data), y_at, y.nbytes)
        found["right" if numpy.allclose(y, wanted, rtol=1e-3) else "wrong"].append(algorithm)
        found["untouched"] += [algorithm] * bool((y == -1).all())

chosen = collections.Counter()
sizes = ((1, 8, 64), (1, 3, 64, 512), (7, 28, 112), (8, 64, 512), (1, 3, 5, 7))
for shape in itertools.product(*sizes):
    best, ranked, count = c_int(), (c_int * 256)(), c_int()
    layer = (handle, *describe(*shape))
    cudnn.cudnnGetConvolutionForwardAlgorithm(*layer, 2, WORKSPACE_BYTES, byref(best))
    cudnn.cudnnGetConvolutionForwardAlgorithm_v7(*layer, 8, byref(count), ranked)
    chosen.update([f"v6: {best.value}", f"v7: {ranked[0]}"])
print(json.dumps({**found, "chosen": chosen}))
