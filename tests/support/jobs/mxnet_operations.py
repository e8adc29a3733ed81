"""Check one operation of MXNet against the CPU, in a process of its own. Name it as an argument."""

import sys

import mxnet as mx
import numpy


def convolution(x, k, cudnn_off):
    with mx.autograd.record():
        return mx.nd.Convolution(
            x, k, kernel=(3, 3), num_filter=16, no_bias=True, cudnn_off=cudnn_off
        )


def backward(x, k, cudnn_off):
    convolution(x, k, cudnn_off).backward()
    return k.grad


OPERATIONS = {
    "element-wise": lambda x, k: mx.nd.relu(x) * 2,
    "product": lambda x, k: mx.nd.dot(x.reshape((-1, 16)), k.reshape((16, -1))),
    "forward": lambda x, k: convolution(x, k, False),
    "forward-without-cudnn": lambda x, k: convolution(x, k, True),
    "backward": lambda x, k: backward(x, k, False),
    "backward-without-cudnn": lambda x, k: backward(x, k, True),
}
for _ in range(2):
    results, values = [], [numpy.random.rand(*s) for s in ((8, 3, 32, 32), (16, 3, 3, 3))]
    for device in (mx.gpu(), mx.cpu()):
        inputs = [mx.nd.array(value, ctx=device) for value in values]
        for array in inputs:
            array.attach_grad()
        results.append(OPERATIONS[sys.argv[1]](*inputs).asnumpy())
    print("right" if numpy.allclose(*results, rtol=1e-3) else "wrong")
