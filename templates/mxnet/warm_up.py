import mxnet as mx

# Before 1.3 there is no way to ask, and trying a GPU that is not there aborts the process.
count_gpus = getattr(mx.context, "num_gpus", lambda: 1)
context = mx.gpu() if count_gpus() else mx.cpu()


def results(value):
    x, k = mx.nd.full((8, 3, 32, 32), value, context), mx.nd.ones((16, 3, 3, 3), context)
    x.attach_grad()
    k.attach_grad()
    with mx.autograd.record():
        features = mx.nd.Convolution(x, k, kernel=(3, 3), num_filter=16, no_bias=True)
    features.backward()
    product = mx.nd.dot(x.reshape((-1, 16)), mx.nd.ones((16, 10), context))
    return [array.asnumpy() for array in (mx.nd.relu(x) * 2, product, features, k.grad)]


# Twice, because a broken algorithm may leave the right answer of its first trial in memory.
names = ("element-wise", "matrix product", "convolution forward", "convolution backward")
wrong = [
    name
    for value in (1.0, 3.0)
    for name, got, factor in zip(names, results(value), (2, 16, 27, 7200))
    if not abs(got / (factor * value) - 1).max() < 0.01
]
if wrong:
    raise SystemExit("MXNet computed wrong numbers in: " + ", ".join(sorted(set(wrong))))
print("warmed MXNet %s on the %s" % (mx.__version__, context.device_type.upper()))
