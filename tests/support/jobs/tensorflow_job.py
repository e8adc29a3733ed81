"""Train a small convolutional network from the same weights on the GPU and the CPU."""

import os

os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
import numpy
import tensorflow as tf
from tensorflow.keras import layers

assert tf.config.list_physical_devices("GPU"), "TensorFlow sees no GPU"
draw = numpy.random.RandomState(1)
pictures, labels = draw.rand(96, 32, 32, 3).astype("float32"), draw.randint(10, size=96)
weights, losses = None, []
for device in ("/GPU:0", "/CPU:0"):
    with tf.device(device):
        stack = [layers.Conv2D(16, 3, input_shape=(32, 32, 3)), layers.BatchNormalization()]
        stack += [layers.ReLU(), layers.Conv2D(32, 3), layers.MaxPool2D(), layers.Flatten()]
        model = tf.keras.Sequential([*stack, layers.Dense(10, activation="softmax")])
        weights = weights or model.get_weights()
        model.set_weights(weights)
        model.compile(tf.keras.optimizers.SGD(0.001), "sparse_categorical_crossentropy")
        history = model.fit(pictures, labels, epochs=3, shuffle=False, verbose=0).history
        losses.append(history["loss"])
print("agrees with" if numpy.allclose(*losses, rtol=1e-3) else "differs from", "the CPU")
