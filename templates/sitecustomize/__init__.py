# This folder is warmcontainer's. Python imports it at each start, and hook.py does the work.
#
# Another `sitecustomize`, such as a monitoring agent's, may run this file in its own namespace.
# So it has no docstring, and leaves no name behind.


def _warmcontainer():
    import _imp
    import os
    import sys
    from _frozen_importlib_external import SourceFileLoader

    namespace, hook = globals(), {}
    del namespace["_warmcontainer"]
    # Python leaves the frames of this file name out of tracebacks and warnings.
    importer = "<frozen importlib._bootstrap>"
    try:
        _imp._fix_co_filename(sys._getframe(1).f_code, importer)
        library = os.path.dirname(os.__file__)
        code = SourceFileLoader("hook", library + "/sitecustomize/hook.py").get_code("hook")
        _imp._fix_co_filename(code, importer)
        exec(code, hook)
        hidden = hook["start"](library)
    except Exception:
        return  # The program then runs without the cache.
    if hidden:
        hook["run_in_our_place"](hidden, namespace)


_warmcontainer()
