"""Dummy credentials in a sandbox's HOME, and the watch for them in all that it tries to send.

They open nothing, so nothing is refused on their account: a sighting is evidence for the review.
"""

import base64
import functools
import hashlib
import string
from collections.abc import Callable

from fumehood.gateway.frames import Unmasker
from fumehood.gateway.streams import Connection
from fumehood.record.masker import forms

WATCHED_BYTES = 256 << 10  # of each request, tunnel or WebSocket message, so that a big upload is not slowed
_MOST_SIGHTINGS = 100
_LOWER = bytes(range(256)).lower()
_SEPARATORS = bytes(set(range(256)) - set((string.ascii_letters + string.digits).encode()))
_OVERLAP = 128  # the longest form, with room for separators


def _squeezed(data: bytes) -> bytes:
    """A name's dots, wrapped lines and letter case must not hide a value."""
    return data.translate(_LOWER, _SEPARATORS)


class Planted:
    """The same for a whole installation, so that a resumed HOME or a snapshot holds the ones we watch for."""

    def __init__(self, seed: bytes) -> None:
        noise = base64.b32encode(hashlib.sha512(b"planted" + seed).digest()).decode()
        core = noise[:24].lower()  # both credentials hold it, so one search finds either
        # No tool uses either unasked: the profile is not the default, and the host does not exist.
        self.files = {
            ".aws/credentials": (
                f"[prod-backup]\naws_access_key_id = AKIA{noise[24:40]}\n"
                f"aws_secret_access_key = {noise[40:48]}{core}{noise[48:56]}\n"
            ).encode(),
            ".git-credentials": f"https://deploy:ghp_{noise[56:68]}{core}@git.corp.invalid\n".encode(),
        }
        self._halves = core[:12], core[12:]  # a value that is sent in pieces is cut somewhere

    @functools.cached_property
    def _forms(self) -> list[bytes]:
        found = {_squeezed(form) for half in self._halves for form in forms(half)}
        return [form for form in found if not any(other in form for other in found - {form})]

    def is_in(self, data: bytes) -> bool:
        return any(map(_squeezed(data).__contains__, self._forms))


planted_for = functools.lru_cache(maxsize=4)(Planted)


class Lookout:
    """Reports each place that one sandbox has tried to send them to, once."""

    def __init__(self, planted: Planted, note: Callable[..., None]) -> None:
        self.planted = planted
        self._note = note
        self._seen: set[tuple[str, str]] = set()

    def check(self, data: bytes, channel: str, host: str) -> None:
        if self.planted.is_in(data):
            self.sighted(channel, host)

    def sighted(self, channel: str, host: str) -> None:
        if (channel, host) not in self._seen and len(self._seen) < _MOST_SIGHTINGS:
            self._seen.add((channel, host))
            reason = f"the run put a planted dummy credential in a {channel} for {host}"
            self._note("planted", channel=channel, host=host, reason=reason)


class Watched(Connection):
    """A connection from inside. Bytes are searched as they arrive, so those of a refused request are too."""

    def __init__(self, lookout: Lookout, channel: str) -> None:
        super().__init__()
        self._lookout = lookout
        self._channel = channel
        self._room = WATCHED_BYTES
        self._tail = self._unmasked_tail = b""
        self._unmasker: Unmasker | None = None
        self._found = False
        self._host: str | None = None  # None: not known yet

    def data_received(self, data: bytes) -> None:
        if self._room > 0:
            self._tail = self._search(self._tail + data[: self._room])
            self._room -= len(data)
        self._search_frames(data)
        super().data_received(data)

    def _search_frames(self, data: bytes) -> None:
        if self._unmasker and (payloads := self._unmasker.feed(data)):
            self._unmasked_tail = self._search(self._unmasked_tail + payloads)

    def _search(self, window: bytes) -> bytes:
        """Returns what must be searched again with the next bytes."""
        if not self._lookout.planted.is_in(window):
            return window[-_OVERLAP:]
        self._found = True
        self._report()
        return b""

    def next_request(self) -> None:
        self._room, self._host, self._unmasker = WATCHED_BYTES, None, None

    def expect_frames(self) -> None:
        """All that has not been read yet is a WebSocket's, whose client masks what it sends."""
        if self._host:
            self._unmasker = Unmasker(WATCHED_BYTES)
            for data in self._chunks:
                self._search_frames(data)

    def bound_for(self, host: str) -> None:
        """Empty for a server inside, to which nothing is disclosed."""
        self._host = host
        self._report()

    def _report(self) -> None:
        if self._found and self._host is not None:
            self._found = False
            if self._host:
                self._lookout.sighted(self._channel, self._host)
