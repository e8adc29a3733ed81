"""Run a command line as a user would."""

import os
import subprocess


def runner(program):
    """A function that runs `program`. `status` is the expected exit status, None for any."""

    def run(*words, status=0, env=None, **options):
        options.setdefault("text", True)
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(
            [*program, *map(str, words)],
            capture_output=True,
            env={**os.environ, **(env or {})},
            **options,
        )
        assert "Traceback" not in str(done.stderr), done.stderr
        assert status in (None, done.returncode), f"{done.stdout}\n{done.stderr}"
        return done

    return run
