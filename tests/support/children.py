"""Do something in a copy of this process, which may be killed, limited or given another uid."""

import os
import signal
import sys
import traceback
import warnings

from warmcontainer.errors import WarmcontainerError


def in_a_child(action):
    """Its status: 1 for an error that names a fix, 2 for any other, negative for a signal."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About threads, which tests have.
        pid = os.fork()
    if not pid:
        try:
            action()
        except BaseException as error:
            traceback.print_exc()
            os._exit(1 if isinstance(error, WarmcontainerError) else 2)
        os._exit(0)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        raise


def killed_at(step, action):
    """Do `action`, and die just before its `step`th change to a folder."""

    def count(event, _):
        nonlocal step
        if event in ("os.rename", "os.remove", "os.rmdir", "os.utime") and (step := step - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    return in_a_child(lambda: (sys.addaudithook(count), action()))
