import mxnet as mx

# Before 1.3 there is no way to ask, and trying a GPU that is not there aborts the process.
count_gpus = getattr(mx.context, "num_gpus", lambda: 1)
context = mx.gpu() if count_gpus() else mx.cpu()
x, k, w = inputs = [mx.nd.ones(s, context) for s in ((8, 3, 32, 32), (16, 3, 3, 3), (16, 10))]
for array in inputs:
    array.attach_grad()
with mx.autograd.record():
    features = mx.nd.relu(mx.nd.Convolution(x, k, kernel=(3, 3), num_filter=16, no_bias=True))
    loss = mx.nd.mean(mx.nd.dot(features.reshape((-1, 16)), w))
loss.backward()
for array in inputs:
    assert abs(array.grad.asnumpy().sum() - 432) < 4, "MXNet computed a wrong gradient"
print("warmed MXNet %s on the %s" % (mx.__version__, context.device_type.upper()))
