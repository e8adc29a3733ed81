import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
import jax
import jax.numpy as jnp


def loss(x, k, w):
    features = jnp.maximum(jax.lax.conv(x, k, (1, 1), "VALID"), 0)
    return jnp.mean(jnp.dot(features.reshape(-1, 16), w))


inputs = [jnp.ones(shape) for shape in ((8, 3, 32, 32), (16, 3, 3, 3), (16, 10))]
for gradient in jax.jit(jax.grad(loss, (0, 1, 2)))(*inputs):
    assert abs(float(gradient.sum()) - 432) < 4, "JAX computed a wrong gradient"
print("warmed JAX %s on the %s" % (jax.__version__, jax.devices()[0].platform.upper()))
