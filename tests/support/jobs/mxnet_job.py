"""Classify one picture with ResNet-50, with the same weights on the GPU and the CPU."""

import mxnet as mx
import numpy

devices = [mx.gpu(), mx.cpu()]
network = mx.gluon.model_zoo.vision.get_model("resnet50_v1")
network.initialize(mx.init.Xavier(), ctx=devices)
picture = numpy.random.RandomState(1).rand(1, 3, 224, 224)
got, wanted = (network(mx.nd.array(picture, ctx=device)).asnumpy() for device in devices)
is_close = abs(got - wanted).max() < 1e-3 * abs(wanted).max()
print("agrees with" if is_close else "differs from", "the CPU")
