import torch

gpu = torch.cuda.is_available()
x, k, w = inputs = [
    torch.ones(shape, device="cuda" if gpu else "cpu", requires_grad=True)
    for shape in ((8, 3, 32, 32), (16, 3, 3, 3), (16, 10))
]
features = torch.nn.functional.conv2d(x, k).relu()
features.reshape(-1, 16).mm(w).mean().backward()
for tensor in inputs:
    assert abs(tensor.grad.sum().item() - 432) < 4, "PyTorch computed a wrong gradient"
print("warmed PyTorch %s on the %s" % (torch.__version__, "GPU" if gpu else "CPU"))
