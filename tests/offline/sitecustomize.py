"""On the path of every process that the tests start: Python may reach nothing but loopback."""

import sys

_LOOPBACK = ("127.0.0.1", "::1", "localhost", "", None)


def _guard(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if (host.decode() if isinstance(host, bytes) else host) not in _LOOPBACK:
        raise RuntimeError(f"a test tried to reach {host}")


sys.addaudithook(_guard)
