"""The program that dumps and restores containers. It runs as root, in a container of its own.

It imports nothing from the rest of warmcontainer, and knows nothing of Docker's API. The host talks
to it by `protocol`, and shares `format` with it. docs/architecture.md has the states of a restore.
"""
