"""The errors that fumehood raises. Each message gives the cause, then the remedy."""


class FumehoodError(Exception):
    """The base of every error below."""


class UsageError(FumehoodError, ValueError):
    """An argument cannot be used."""


class PolicyError(UsageError):
    """A policy cannot be read, or holds a rule that cannot work."""


class HostError(FumehoodError):
    """This machine lacks something that confinement needs. Nothing ran."""


class SandboxError(FumehoodError):
    """The sandbox has ended, or broke."""


class LimitError(SandboxError):
    """A limit ended the whole sandbox."""

    def __init__(self, message: str, limit: str = "") -> None:
        super().__init__(message)
        self.limit = limit


class WaitTimeout(FumehoodError, TimeoutError):
    """What was waited for did not happen in time. The sandbox goes on."""


class PoolFullError(WaitTimeout):
    """No sandbox of a pool became free in time."""


class FileError(FumehoodError, OSError):
    """A file operation inside the sandbox failed; `errno` says how."""


class MissingFileError(FileError, FileNotFoundError):
    """There is no such file inside the sandbox."""


class WorkspaceError(FumehoodError):
    """The project cannot be copied, or its changes cannot be read."""


class ConflictError(WorkspaceError):
    """Applying would overwrite the owner's own edits. Nothing was changed."""

    paths: tuple[str, ...] = ()


class HeldError(WorkspaceError):
    """The review holds these changes until the owner accepts them. Nothing was changed or sent."""


class PublishError(FumehoodError):
    """A pull request could not be opened."""


class RecordError(FumehoodError):
    """The record cannot be read or written."""


class SecretError(FumehoodError):
    """A secret cannot be had, or cannot be kept out of the sandbox."""


class ApprovalError(FumehoodError):
    """There is no such approval waiting, or it cannot be answered that way."""


class ToolError(Exception):
    """For a host tool to raise. Its message goes to the sandbox; any other exception's does not."""


class MediaError(FumehoodError):
    """A picture, a sound or a video cannot be attached."""


class ModelError(FumehoodError):
    """There is no model to ask, or it gave no usable answer."""


class ContextError(ModelError):
    """The prompt is longer than the model can read."""


class LookupFailed(FumehoodError):
    """The search index, its model or a language server could not run. The sandbox goes on."""


class BrowserError(FumehoodError):
    """A page could not be opened or read."""


class StaleError(BrowserError):
    """A ref no longer names what it named. Nothing was done."""


class RefusedError(BrowserError):
    """The policy refused the page."""


class ServerError(FumehoodError):
    """A server cannot be reached, is shutting down, or gave no usable answer."""


class AccessError(FumehoodError):
    """A server does not take the token, or the token lacks the right."""


class QuotaError(FumehoodError):
    """A server has no room for this now. Nothing was started."""
