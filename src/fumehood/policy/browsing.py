"""The [browser] section."""

from typing import Self

from fumehood.policy import hosts
from fumehood.policy.base import Count, Section, Text
from fumehood.policy.operations import Operation, readings
from fumehood.policy.services import Url
from fumehood.policy.units import Duration, Size


class Place(str):
    """An origin, or one operation on it: "https://shop.example", "POST https://shop.example/cart/*"."""

    url: Url
    operation: Operation | None

    @classmethod
    def parse(cls, value: object) -> Self:
        method, _, rest = str(value).strip().rpartition(" ")
        origin = "/".join(rest.split("/")[:3])
        path = rest.removeprefix(origin)
        place = cls(str(value).strip())
        place.url = Url.parse(origin)
        if not method and path not in ("", "/"):
            raise ValueError(f'{value!r} has a path and no method; write "{origin}", or "POST {rest}"')
        place.operation = Operation.parse(f"{method} {path or '/'}") if method else None
        return place

    def is_at(self, scheme: str, host: str, port: int) -> bool:
        url = self.url
        return (url.scheme, url.port) == (scheme, port) and (
            url.host == host or (url.is_local and hosts.is_localhost(host))
        )

    def covers(self, method: str, path: str, *, loosely: bool = False) -> bool:
        if self.operation is None:
            return True
        paths = readings(path)
        if loosely:
            return paths is None or any(self.operation.may_match(method, each) for each in paths)
        return bool(paths) and all(self.operation.matches(method, each) for each in paths or ())


class BrowserRules(Section, frozen=True):
    sign_in: tuple[Place, ...] = ()
    submit: tuple[Place, ...] = ()
    pay: tuple[Place, ...] = ()
    payments: tuple[Place, ...] = ()  # what counts as paying, beside card fields
    upload: tuple[Place, ...] = ()
    download: tuple[Place, ...] = ()
    clipboard: tuple[Place, ...] = ()
    script: tuple[Place, ...] = ()
    controls: bool | tuple[Place, ...] = ()  # where a model may click and type by itself, beside pages inside
    scanner: tuple[Text, ...] = ()
    max_download: Size = Size(1 << 30)
    max_actions: Count = 10_000
    timeout: Duration = Duration(4 * 3600)
