"""Saved logins. Each belongs to one tenant and a list of origins, and expires."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fumehood.browser import site_data
from fumehood.browser.authority import action_at
from fumehood.browser.site_data import SiteData
from fumehood.errors import RecordError, UsageError
from fumehood.policy.services import Url
from fumehood.policy.units import Duration
from fumehood.record.home import write_whole
from fumehood.record.recorder import Recorder
from fumehood.record.tenants import check_name
from fumehood.text import one_line, some
from fumehood.threads import offload

if TYPE_CHECKING:
    from fumehood.browser.browser import Browser

FORMAT = 1
_LONGEST_LIFE = Duration(400 * 86400)  # Chromium keeps no cookie for longer
_SHORTEST_MASKED = 16  # shorter values are mostly settings, such as "en-GB", that pages also show
_LONGEST_MASKED = 8192  # longer ones are cached data, and would slow the masking of all text
_TOKEN_FIELD = r'(?i)"[\w-]{0,40}(?:token|secret|session|jwt)[\w-]{0,40}"\s*:\s*"([^"\\]+)"'


class _Versioned(msgspec.Struct, frozen=True):
    format: int


class Login(_Versioned, frozen=True):
    tenant: str
    name: str
    origins: list[str]
    expires: float  # as time.time() gives it
    data: SiteData

    @property
    def owner(self) -> str:
        return f"{self.tenant}/{self.name}"

    @property
    def has_expired(self) -> bool:
        return self.expires <= time.time()


def check_origins(given: Sequence[str]) -> list[str]:
    """In the spelling that decisions use."""
    origins = []
    for each in [given] if isinstance(given, str) else given:
        try:
            url = Url.parse(each)
        except ValueError:
            raise UsageError(
                f"{one_line(repr(each))} is not an origin; write one such as https://app.example.com"
            ) from None
        origins.append(action_at(url).origin)
        if url.target != "/":
            raise UsageError(f"a login covers a whole origin, not a path; write {origins[-1]}")
    if not origins:
        raise UsageError("a login needs an origin; name one such as https://app.example.com")
    return list(dict.fromkeys(origins))


def check_lifetime(expires: float | str) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := Duration.parse(expires)) <= _LONGEST_LIFE:
            return seconds
    raise UsageError(
        f"a login cannot expire after {one_line(repr(expires))}; "
        f"give a time such as 12h or 7d, above zero and up to {_LONGEST_LIFE}"
    )


def _path(home: Path, tenant: str, name: str) -> Path:
    return home / "logins" / check_name(tenant, "tenant") / f"{check_name(name, 'login')}.json"


def _command(verb: str, tenant: str, name: str) -> str:
    return f"`fumehood profile {verb} {name}" + f" --tenant {tenant}" * (tenant != "default") + "`"


def _missing(tenant: str, name: str) -> UsageError:
    """The same whether or not another tenant has one, which is not this tenant's to know."""
    return UsageError(
        f"the tenant {tenant} has no saved login {name}; "
        f"check the name and the tenant, or make it with {_command('save', tenant, name)}"
    )


def names(home: Path, tenant: str | None = None) -> list[tuple[str, str]]:
    """The tenant and name of each login, expired ones included."""
    folder = "*" if tenant is None else check_name(tenant, "tenant")
    return sorted((path.parent.name, path.stem) for path in home.glob(f"logins/{folder}/[!.]*.json"))


def read(home: Path, tenant: str, name: str) -> Login:
    """Even if it has expired."""
    remedy = f"make it again with {_command('save', tenant, name)}"
    try:
        content = _path(home, tenant, name).read_bytes()
        if (found := msgspec.json.decode(content, type=_Versioned).format) != FORMAT:
            raise RecordError(
                f"the saved login {tenant}/{name} has format {found}, and this fumehood reads {FORMAT}; "
                f"upgrade fumehood, or {remedy}"
            )
        login = msgspec.json.decode(content, type=Login)
    except FileNotFoundError:
        raise _missing(tenant, name) from None
    except OSError as error:
        raise RecordError(f"cannot read {error.filename}: {error.strerror}; {remedy}") from None
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        raise RecordError(f"the saved login {tenant}/{name} is damaged; {remedy}") from None
    if (login.tenant, login.name) != (tenant, name):
        raise RecordError(f"the file of {tenant}/{name} was saved for another tenant or name; {remedy}")
    return login


def unexpired(login: Login) -> Login:
    if login.has_expired:
        command = _command("save", login.tenant, login.name)
        raise UsageError(f"the saved login {login.owner} has expired; sign in again with {command}")
    return login


def load(home: Path, tenant: str, name: str) -> Login:
    return unexpired(read(home, tenant, name))


def check_local(login: Login, is_inside: Callable[[str, int], bool]) -> bool:
    """Whether it is for localhost, a name that the servers of the sandbox's own code go by too."""
    local = [url for url in map(Url.parse, login.origins) if url.is_local]
    for url in local:
        if is_inside(url.host, url.port):
            raise UsageError(
                f"the saved login {login.owner} is for port {url.port} of localhost, where code in the sandbox "
                f"could listen; add --host-port {url.port}"
            )
    return bool(local)


def save(
    home: Path, tenant: str, name: str, origins: Sequence[str], expires: float | str, data: SiteData
) -> list[str]:
    """Keeps what belongs to the origins, and returns the places whose entries were dropped."""
    path, origins, seconds = _path(home, tenant, name), check_origins(origins), check_lifetime(expires)
    kept, dropped = data.within(origins)
    if not kept.cookies and not kept.origins:
        elsewhere = f", only for {some(dropped)}" * bool(dropped)
        raise UsageError(
            f"there is no cookie or storage for {some(origins)}{elsewhere}; sign in first, or check the origins"
        )
    try:
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(mode=0o700, exist_ok=True)
        write_whole(
            path, msgspec.json.encode(Login(FORMAT, tenant, name, origins, time.time() + seconds, kept))
        )
    except OSError as error:
        raise RecordError(f"cannot write {path}: {error.strerror}; check the state folder") from None
    return dropped


def remove(home: Path, tenant: str, name: str) -> None:
    try:
        _path(home, tenant, name).unlink()
    except FileNotFoundError:
        raise _missing(tenant, name) from None


def _secrets(data: SiteData) -> Iterator[str]:
    yield from (cookie.value for cookie in data.cookies)
    for item in (item for storage in data.origins for item in storage.local_storage):
        # Sites also keep titles and addresses there, which their pages show.
        yield from (word for word in item.value.split() if not re.fullmatch(r"[\w.+-]+@[\w.-]+", word))
        yield from re.findall(_TOKEN_FIELD, item.value)  # sign-in libraries keep their tokens within JSON


async def restore(browser: Browser, login: Login, recorder: Recorder) -> None:
    """The guards go up before the first value goes in."""
    for value in set(_secrets(login.data)):
        if _SHORTEST_MASKED <= len(value) <= _LONGEST_MASKED:
            browser.masker.add(value)
    browser.authority.login = login.owner
    browser.authority.signed_in(login.origins)
    recorder.commit("browser.login", login=login.owner, origins=login.origins, expires=login.expires)
    await site_data.put(browser, login.data)


async def capture(
    browser: Browser, home: Path, tenant: str, name: str, origins: Sequence[str], expires: float | str
) -> None:
    data = await site_data.take(browser, check_origins(origins))
    await offload(lambda: save(home, tenant, name, origins, expires, data))
