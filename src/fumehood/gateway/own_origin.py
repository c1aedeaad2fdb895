"""Where a page of fumehood's is served to the owner's own browser."""

import errno
import secrets
import socket

from fumehood.errors import UsageError
from fumehood.gateway import own_ports


class OwnOrigin:
    """A port, under a name that is drawn at random below localhost.

    A sandbox may once have been published on the same port. Its page cannot have known this name, so no
    service worker, cached script or open tab of its shares the origin, and no published port shares its cookies.
    """

    def __init__(self, label: str, port: int, remedy: str) -> None:
        self.listeners = [own_ports.listen(port, remedy=remedy)]
        self.port: int = self.listeners[0].getsockname()[1]
        self.name = f"{label}-{secrets.token_hex(8)}.localhost"
        self.host = f"{self.name}:{self.port}"
        # Browsers try ::1 first for such a name, so nobody else may be listening there.
        try:
            second = socket.create_server(("::1", self.port), family=socket.AF_INET6)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                self.close()
                raise UsageError(
                    f"cannot listen on port {self.port} of ::1: it is in use; {remedy}"
                ) from None
        else:
            second.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.listeners.append(second)

    def close(self) -> None:
        for listener in reversed(self.listeners):  # the first holds the mark that keeps sandboxes away
            listener.close()
