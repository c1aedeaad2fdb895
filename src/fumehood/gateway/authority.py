"""The installation's certificate authority. Only sandboxes trust it; its key never enters one."""

import functools
import ssl
from pathlib import Path

from fumehood.guest import linux
from fumehood.record.home import building


class Authority:
    """Loading it reads two small files. The cryptography library is imported only to sign."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "authority"
        if not self._folder.exists():
            from fumehood.gateway import certificates

            with building(self._folder) as folder:
                certificates.create_authority(folder)
        self.certificate = (self._folder / "root.pem").read_bytes()

    @property
    def server_key_hash(self) -> str:
        """Every server certificate has the same key, which is how Chromium is told to accept them."""
        return (self._folder / "server.spki").read_text()

    def context_for(self, host: str) -> ssl.SSLContext:
        return _context(self._folder, self.certificate, host)


@functools.lru_cache(maxsize=512)
def _context(folder: Path, root: bytes, host: str) -> ssl.SSLContext:
    from fumehood.gateway import certificates

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    context.num_tickets = 0
    with open(linux.memory_file(b"certificate"), "wb", buffering=0) as file:  # OpenSSL reads only from paths
        file.write(certificates.issue(folder, root, host))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", folder / "server.key")
    return context
