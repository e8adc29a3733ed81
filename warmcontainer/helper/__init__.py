"""The helper that takes snapshots, and the agent that resumes them. Each runs as root, apart.

They import nothing from the rest of warmcontainer, and know nothing of Docker's API. The host talks
to the helper by `protocol`, and to the agent by `tickets`.
docs/architecture.md has the states of a restore.
"""
