import mxnet as mx

try:
    context = mx.gpu()
    mx.nd.zeros((1,), context).asnumpy()
except mx.MXNetError as error:
    print("MXNet cannot use a GPU: %s" % str(error).splitlines()[0])
    context = mx.cpu()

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
