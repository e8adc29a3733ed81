"""The example that ends each command's help."""

import typer

EXAMPLES = {
    "run": "run --rm --gpus all myapp python infer.py",
    "create": "create --name app --gpus all myapp",
    "compose": "compose up -d",
    "docker": "docker run --rm --gpus all myapp",
    "config": "config --image myapp",
    "cache": "cache ls",
    "generate": "generate k8s myapp",
    "warm": "warm --gpus all myapp python infer.py",
    "verify": "verify --gpus all myapp python infer.py",
    "bench": "bench --gpus all myapp python infer.py",
    "timeline": "timeline --gpus all --ready tcp:8000 myserver",
    "snapshot": "snapshot --gpus all --ready tcp:8000 myserver",
    "bake": "bake --gpus all myapp --tag myapp:warm --warm-up 'python infer.py'",
    "doctor": "doctor myapp --arch H100",
    "stats": "stats myapp",
    "agent": "agent status",
    "agent status": "agent status --json",
    "agent stop": "agent stop",
    "agent image": "agent image registry.example.com/warmcontainer-agent:1",
    "uninstall": "uninstall --yes",
    "cache ls": "cache ls --json",
    "cache dir": "cache dir myapp",
    "cache rm": "cache rm myapp",
    "cache prune": "cache prune --older-than 30d",
    "cache export": "cache export myapp -o myapp.tar.zst",
    "cache import": "cache import myapp.tar.zst",
    "cache push": "cache push myapp:1.4 registry.example.com/caches",
    "cache pull": "cache pull myapp:1.4 registry.example.com/caches",
    "generate compose": "generate compose --from compose.yaml -o compose.warm.yaml",
    "generate dockerfile": "generate dockerfile myapp:1.4",
    "generate k8s": "generate k8s --from deployment.yaml",
    "config trust": "config trust",
}


def add_examples(app: typer.Typer, prefix: str = "") -> None:
    """Give each command below `app` its example."""
    for command in app.registered_commands:
        assert command.callback
        command.epilog = _epilog(prefix + (command.name or command.callback.__name__))
    for group in app.registered_groups:
        assert group.typer_instance
        group.epilog = _epilog(f"{prefix}{group.name}")
        add_examples(group.typer_instance, f"{prefix}{group.name} ")


def _epilog(name: str) -> str | None:
    return f"Example: warmcontainer {EXAMPLES[name]}" if name in EXAMPLES else None
