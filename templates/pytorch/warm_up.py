import torch

gpu = torch.cuda.is_available()
device = "cuda" if gpu else "cpu"


def results(value):
    x = torch.full((8, 3, 32, 32), value, device=device, requires_grad=True)
    k = torch.ones((16, 3, 3, 3), device=device, requires_grad=True)
    features = torch.nn.functional.conv2d(x, k)
    features.sum().backward()
    return x.relu() * 2, x.reshape(-1, 16).mm(torch.ones((16, 10), device=device)), features, k.grad


# Twice, because a broken algorithm may leave the right answer of its first trial in memory.
names = ("element-wise", "matrix product", "convolution forward", "convolution backward")
wrong = [
    name
    for value in (1.0, 3.0)
    for name, got, factor in zip(names, results(value), (2, 16, 27, 7200))
    if not abs(got / (factor * value) - 1).max() < 0.01
]
if wrong:
    raise SystemExit("PyTorch computed wrong numbers in: " + ", ".join(sorted(set(wrong))))
print("warmed PyTorch %s on the %s" % (torch.__version__, "GPU" if gpu else "CPU"))
