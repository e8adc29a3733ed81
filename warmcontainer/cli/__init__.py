"""Command-line declarations, and text and JSON rendered from the same records."""
