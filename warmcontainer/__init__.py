"""Keep the compile caches of GPU containers warm."""

__version__ = "0.1.0"
