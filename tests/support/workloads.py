"""Python workloads that compile something and check the result."""

JAX = """
import jax, jax.numpy as jnp
assert jax.jit(lambda x: (x @ x).sum())(jnp.ones((4, 4))) == 64
"""

# Compile time grows faster than the number of layers: 12 take seconds on a CPU, 48 take minutes.
JAX_TRAINING_STEP = """
import jax, jax.numpy as jnp, numpy as np

def loss(layers, x):
    for w in layers:
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
        x = x + jax.nn.gelu(jax.nn.softmax((x @ w) @ x.T) @ x @ w)
    return (x * x).mean()

layers = [np.full((32, 32), 0.01 * n, "float32") for n in range(1, {layers} + 1)]
step, batch = jax.jit(jax.grad(loss)), np.eye(32, dtype="float32")
gradients = step(layers, batch)
assert np.isfinite(gradients[0]).all()
print("platform", jax.default_backend())
"""

CUPY = """
import cupy
x = cupy.arange(1000, dtype="float32")
assert int((cupy.sort(x[::-1]) * 2 + 1).sum()) == 1000000
assert int(cupy.cumsum(cupy.ones(10))[-1]) == 10
"""

TORCH_COMPILE = """
import torch
def step(x):
    return torch.softmax(torch.relu(x @ x) + x.sin(), -1).square().sum(-1)
x = torch.rand(256, 256, device="cuda")
torch.testing.assert_close(torch.compile(step)(x), step(x), rtol=1e-3, atol=1e-4)
"""

# For timing: what TORCH_COMPILE compiles is too little to show beside PyTorch's imports.
# It prints the time at which each phase ends.
TORCH_TRAINING_STEP = """
import time
print("container", time.time())
import torch, torch._dynamo, torch._inductor.compile_fx
print("imports", time.time())
layers = [torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0) for _ in range(12)]
model = torch.nn.Sequential(*layers).cuda()
torch.compile(model)(torch.rand(128, 8, 256).cuda()).square().mean().backward()
assert all(weights.grad.isfinite().all() for weights in model.parameters())
print("step", time.time())
"""

# Runs a step at each request, in one process, so that only the first compiles.
SERVED = """
import http.server, signal, sys, jax
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
names = {{}}
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        exec("step(layers, batch)[0].block_until_ready()" if names else {step!r}, names)
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", {port}), Handler).serve_forever()
"""
