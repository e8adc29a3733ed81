import os

os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
import tensorflow as tf
from tensorflow.python.client import device_lib

gpu = any(device.device_type == "GPU" for device in device_lib.list_local_devices())


def results(value):
    # Variables, because TensorFlow would work out a graph of constants on the CPU.
    x, k = tf.Variable(tf.fill([8, 32, 32, 3], value)), tf.Variable(tf.ones([3, 3, 3, 16]))
    found = [tf.nn.relu(x) * 2, tf.matmul(tf.reshape(x, [-1, 16]), tf.ones([16, 10]))]
    if tf.__version__.startswith("1."):
        features = tf.nn.conv2d(x, k, [1, 1, 1, 1], "VALID")
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            return session.run(found + [features] + tf.gradients(features, [k, x]))
    with tf.GradientTape() as tape:
        features = tf.nn.conv2d(x, k, [1, 1, 1, 1], "VALID")
    return [tensor.numpy() for tensor in found + [features] + tape.gradient(features, [k, x])]


# Twice, because a broken algorithm may leave the right answer of its first trial in memory.
names = ("element-wise", "matrix product", "convolution forward", "convolution backward")
wrong = [
    name
    for value in (1.0, 3.0)
    for name, got, factor in zip(names, results(value), (2, 16, 27, 7200))
    if not abs(got / (factor * value) - 1).max() < 0.01
]
if wrong:
    raise SystemExit("TensorFlow computed wrong numbers in: " + ", ".join(sorted(set(wrong))))
print("warmed TensorFlow %s on the %s" % (tf.__version__, "GPU" if gpu else "CPU"))
