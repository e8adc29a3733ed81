import os

os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
import tensorflow as tf

images, kernel, weights = [8, 32, 32, 3], [3, 3, 3, 16], [16, 10]


def loss(x, k, w):
    features = tf.nn.relu(tf.nn.conv2d(x, k, [1, 1, 1, 1], "VALID"))
    return tf.reduce_mean(tf.matmul(tf.reshape(features, [-1, 16]), w))


# Variables, because TensorFlow would work out a graph of constants on the CPU.
inputs = [tf.Variable(tf.ones(shape)) for shape in (images, kernel, weights)]
if tf.__version__.startswith("1."):
    from tensorflow.python.client import device_lib

    gpu = any(device.device_type == "GPU" for device in device_lib.list_local_devices())
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        gradients = session.run(tf.gradients(loss(*inputs), inputs))
else:
    gpu = "GPU" in inputs[0].device
    with tf.GradientTape() as tape:
        result = loss(*inputs)
    gradients = [gradient.numpy() for gradient in tape.gradient(result, inputs)]
for gradient in gradients:
    assert abs(gradient.sum() - 432) < 4, "TensorFlow computed a wrong gradient"
print("warmed TensorFlow %s on the %s" % (tf.__version__, "GPU" if gpu else "CPU"))
