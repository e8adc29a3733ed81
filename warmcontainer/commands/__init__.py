"""One use case a file: gather facts, call core, apply the result."""
