import os
import threading

from warmcontainer.engine.endpoint import locate
from warmcontainer.engine.proxy import Proxy


def test_a_proxy_leaves_no_thread_socket_or_folder_behind():
    before, proxy = set(threading.enumerate()), Proxy(locate())
    with proxy.serving(lambda request: None):
        (thread,) = set(threading.enumerate()) - before
    thread.join(30)
    assert not thread.is_alive()
    assert proxy.fileno() == -1
    assert not os.path.exists(proxy.folder)
