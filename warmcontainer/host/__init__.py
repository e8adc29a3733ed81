"""Side effects, one outside system a file."""
