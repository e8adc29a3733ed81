"""Run a command line as a user would."""

import os
import subprocess
from subprocess import DEVNULL, PIPE


def runner(program):
    """A function that runs `program`. `status` is the expected exit status, None for any."""

    def run(*words, status=0, env=None, input=None, timeout=None, **options):
        options = {"text": True, "stdin": DEVNULL if input is None else PIPE, **options}
        command, env = [*program, *map(str, words)], {**os.environ, **(env or {})}
        with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, env=env, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout)
            except BaseException:  # The test's own timeout is no Exception.
                process.kill()
                print(command, "had printed:", *_output_so_far(process), sep="\n")
                raise
        assert "Traceback" not in str(stderr), stderr
        assert status in (None, process.returncode), f"{stdout}\n{stderr}"
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    return run


def _output_so_far(process):
    try:
        return process.communicate(timeout=1)
    except subprocess.TimeoutExpired as expired:  # A child of the command holds the pipes.
        return expired.stdout, expired.stderr
