"""Errors as they travel. One is rebuilt from this closed table, so no name from outside picks a class."""

import msgspec

from fumehood import errors
from fumehood.errors import FileError, FumehoodError, LimitError
from fumehood.sandbox.files import FolderError, ForbiddenFileError
from fumehood.text import harmless


class TokenError(errors.AccessError):
    """The token is missing, unknown, expired or revoked."""


class NotFoundError(errors.UsageError):
    """There is no such thing, or it is another tenant's; the answer does not say which."""


class MalformedError(errors.UsageError):
    """The request does not fit the API's description."""


class TooLargeError(errors.UsageError):
    """The request is larger than the server takes."""


KINDS: dict[type[FumehoodError], tuple[str, int]] = {
    MalformedError: ("malformed", 400),
    TokenError: ("token", 401),
    errors.AccessError: ("access", 403),
    errors.PolicyError: ("policy", 403),
    errors.RefusedError: ("refused", 403),
    ForbiddenFileError: ("forbidden_file", 403),
    NotFoundError: ("not_found", 404),
    errors.MissingFileError: ("missing_file", 404),
    errors.ApprovalError: ("approval", 409),
    errors.BrowserError: ("browser", 409),
    errors.HostError: ("host", 409),
    errors.LookupFailed: ("lookup", 409),
    errors.RecordError: ("record", 409),
    errors.SandboxError: ("sandbox", 409),
    errors.SecretError: ("secret", 409),
    errors.StaleError: ("stale", 409),
    errors.WaitTimeout: ("wait_timeout", 409),
    errors.WorkspaceError: ("workspace", 409),
    FileError: ("file", 409),
    FolderError: ("folder", 409),
    FumehoodError: ("error", 409),
    LimitError: ("limit", 409),
    TooLargeError: ("too_large", 413),
    errors.UsageError: ("usage", 422),
    errors.QuotaError: ("quota", 429),
    errors.ServerError: ("server", 503),
}
_BY_CODE = {code: kind for kind, (code, _) in KINDS.items()}


class Problem(msgspec.Struct, omit_defaults=True):
    """Why a request failed. `error` is for programs, and `message` for people."""

    error: str
    message: str
    limit: str = ""
    errno: int | None = None
    path: str | None = None


def _entry(error: FumehoodError) -> tuple[str, int]:
    return next(KINDS[kind] for kind in type(error).__mro__ if kind in KINDS)


def status_of(error: FumehoodError) -> int:
    return _entry(error)[1]


def problem_of(error: FumehoodError) -> Problem:
    code = _entry(error)[0]
    if isinstance(error, FileError):
        return Problem(code, error.strerror or str(error), errno=error.errno, path=error.filename)
    return Problem(code, str(error), error.limit if isinstance(error, LimitError) else "")


def error_of(problem: Problem) -> FumehoodError:
    kind, message = _BY_CODE.get(problem.error, FumehoodError), harmless(problem.message)
    if issubclass(kind, FileError):
        return kind(problem.errno, message, problem.path)
    return LimitError(message, problem.limit) if kind is LimitError else kind(message)
