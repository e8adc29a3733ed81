import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
import jax
import jax.numpy as jnp


@jax.jit
def results(value):
    x, k = jnp.full((8, 3, 32, 32), value), jnp.ones((16, 3, 3, 3))
    features, backward = jax.vjp(lambda x, k: jax.lax.conv(x, k, (1, 1), "VALID"), x, k)
    product = jnp.dot(x.reshape(-1, 16), jnp.ones((16, 10)))
    return jnp.maximum(x, 0) * 2, product, features, backward(jnp.ones_like(features))[1]


# Twice, because a broken algorithm may leave the right answer of its first trial in memory.
names = ("element-wise", "matrix product", "convolution forward", "convolution backward")
wrong = [
    name
    for value in (1.0, 3.0)
    for name, got, factor in zip(names, results(value), (2, 16, 27, 7200))
    if not abs(got / (factor * value) - 1).max() < 0.01
]
if wrong:
    raise SystemExit("JAX computed wrong numbers in: " + ", ".join(sorted(set(wrong))))
print("warmed JAX %s on the %s" % (jax.__version__, jax.devices()[0].platform.upper()))
