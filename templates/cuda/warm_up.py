import sys
from ctypes import CDLL, byref, c_float, c_size_t, c_void_p, sizeof

VERSIONS = "15 14 13 12 11 10 10.0 9 9.2 9.1 9.0 8 8.0 7 6"


def load(name):
    for suffix in [""] + ["." + version for version in VERSIONS.split()]:
        try:
            return CDLL(name + ".so" + suffix)
        except OSError:
            continue
    return None


def call(function, *arguments):
    status = function(*arguments)
    if status:
        sys.exit("%s failed with status %d" % (function.__name__, status))


def create(function, *arguments):
    handle = c_void_p()
    call(function, byref(handle), *arguments)
    return handle


def ones(count):
    memory = create(driver.cuMemAlloc_v2, c_size_t(4 * count))
    call(driver.cuMemsetD32_v2, memory, 0x3F800000, c_size_t(count))
    return memory


def expect(memory, wanted):
    first = c_float()
    call(driver.cuMemcpyDtoH_v2, byref(first), memory, c_size_t(sizeof(first)))
    assert first.value == wanted, "the GPU computed %r, not %r" % (first.value, wanted)


def multiply(blas):
    handle, n = create(blas.cublasCreate_v2), 64
    # The product, then the two transposed ones of its backward pass.
    for left, right in ((0, 0), (1, 0), (0, 1)):
        a, b, c = ones(n * n), ones(n * n), ones(n * n)
        call(blas.cublasSgemm_v2, handle, left, right, n, n, n, one, a, n, b, n, zero, c, n)
        expect(c, n)


def convolve(dnn):
    """Run one cuDNN convolution forward and backward, and check both results."""
    handle = create(dnn.cudnnCreate)
    xs, ys = create(dnn.cudnnCreateTensorDescriptor), create(dnn.cudnnCreateTensorDescriptor)
    ks, how = create(dnn.cudnnCreateFilterDescriptor), create(dnn.cudnnCreateConvolutionDescriptor)
    call(dnn.cudnnSetTensor4dDescriptor, xs, 0, 0, 8, 3, 32, 32)
    call(dnn.cudnnSetTensor4dDescriptor, ys, 0, 0, 8, 16, 30, 30)
    call(dnn.cudnnSetFilter4dDescriptor, ks, 0, 0, 16, 3, 3, 3)
    call(dnn.cudnnSetConvolution2dDescriptor, how, 0, 0, 1, 1, 1, 1, 1, 0)
    x, k, y = ones(8 * 3 * 32 * 32), ones(16 * 3 * 3 * 3), ones(8 * 16 * 30 * 30)
    room, size = ones(1 << 22), c_size_t(4 << 22)
    forward, backward = dnn.cudnnConvolutionForward, dnn.cudnnConvolutionBackwardData
    call(forward, handle, one, xs, x, ks, k, how, 0, room, size, zero, ys, y)
    expect(y, 27)
    call(backward, handle, one, ks, k, ys, y, how, 0, room, size, zero, xs, x)
    expect(x, 27 * 16)


try:
    driver = CDLL("libcuda.so.1")
except OSError:
    print("nothing to warm: this container has no GPU")
    sys.exit(0)
one, zero = byref(c_float(1)), byref(c_float(0))
call(driver.cuInit, 0)
call(driver.cuCtxSetCurrent, create(driver.cuDevicePrimaryCtxRetain, 0))
warmed = ["CUDA"]
for title, name, work in (("cuBLAS", "libcublas", multiply), ("cuDNN", "libcudnn", convolve)):
    library = load(name)
    if library:
        work(library)
        warmed.append(title)
print("warmed %s on the GPU" % ", ".join(warmed))
