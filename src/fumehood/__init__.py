"""A local-first Linux sandbox for AI agents: one throwaway boundary, one recorded gateway out."""

# Nothing is imported until it is used: the command line and the keeper both start here.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from fumehood.errors import (
        ApprovalError,
        BrowserError,
        ConflictError,
        FileError,
        FumehoodError,
        HostError,
        LimitError,
        MediaError,
        ModelError,
        PolicyError,
        RecordError,
        RefusedError,
        SandboxError,
        SecretError,
        StaleError,
        ToolError,
        UsageError,
        WaitTimeout,
        WorkspaceError,
    )
    from fumehood.gateway.approvals import Approval
    from fumehood.gateway.job import Job
    from fumehood.policy.model import Policy
    from fumehood.sandbox.asynchronous import AsyncSandbox
    from fumehood.sandbox.blocking import Sandbox
    from fumehood.sandbox.results import Changes, PythonResult, Result

__all__ = [
    "Approval",
    "ApprovalError",
    "AsyncSandbox",
    "BrowserError",
    "Changes",
    "ConflictError",
    "FileError",
    "FumehoodError",
    "HostError",
    "Job",
    "LimitError",
    "MediaError",
    "ModelError",
    "Policy",
    "PolicyError",
    "PythonResult",
    "RecordError",
    "RefusedError",
    "Result",
    "Sandbox",
    "SandboxError",
    "SecretError",
    "StaleError",
    "ToolError",
    "UsageError",
    "WaitTimeout",
    "WorkspaceError",
]

_MODULES = {"Policy": "policy.model", "Sandbox": "sandbox.blocking", "AsyncSandbox": "sandbox.asynchronous"}
_MODULES |= {"Approval": "gateway.approvals", "Job": "gateway.job"}
_MODULES |= dict.fromkeys(("Changes", "PythonResult", "Result"), "sandbox.results")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'fumehood' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"fumehood.{_MODULES.get(name, 'errors')}"), name)
