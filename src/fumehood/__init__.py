"""A local-first Linux sandbox for AI agents: one throwaway boundary, one recorded gateway out."""

# Nothing is imported until it is used: the command line and the keeper both start here.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from fumehood.agents.blocking import extract_page_data, run, run_browser_task, run_tests, search_site
    from fumehood.agents.conversation import Conversation
    from fumehood.agents.outcome import RunResult
    from fumehood.agents.tasks import TaskResult, run_task
    from fumehood.errors import (
        AccessError,
        ApprovalError,
        BrowserError,
        ConflictError,
        FileError,
        FumehoodError,
        HeldError,
        HostError,
        LimitError,
        LookupFailed,
        MediaError,
        ModelError,
        PolicyError,
        PoolFullError,
        PublishError,
        QuotaError,
        RecordError,
        RefusedError,
        SandboxError,
        SecretError,
        ServerError,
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
    from fumehood.sandbox.blocking import Pool, Sandbox
    from fumehood.sandbox.changes import FinishedRun
    from fumehood.sandbox.erasure import erase_tenant
    from fumehood.sandbox.pool import AsyncPool
    from fumehood.sandbox.results import Applied, Changes, PythonResult, Result
    from fumehood.saved.snapshots import Snapshot
    from fumehood.workflows.review import AsyncReview, Review
    from fumehood.workflows.saved_tools.library import SavedTool, ToolLibrary
    from fumehood.workflows.saved_tools.results import ToolResult
    from fumehood.workflows.saved_tools.sdk import AsyncSavedTools, SavedTools
    from fumehood.workflows.sequences import AsyncSequence, Sequence, Step

__all__ = [
    "AccessError",
    "Applied",
    "Approval",
    "ApprovalError",
    "AsyncPool",
    "AsyncReview",
    "AsyncSandbox",
    "AsyncSavedTools",
    "AsyncSequence",
    "BrowserError",
    "Changes",
    "ConflictError",
    "Conversation",
    "FileError",
    "FinishedRun",
    "FumehoodError",
    "HeldError",
    "HostError",
    "Job",
    "LimitError",
    "LookupFailed",
    "MediaError",
    "ModelError",
    "Policy",
    "PolicyError",
    "Pool",
    "PoolFullError",
    "PublishError",
    "PythonResult",
    "QuotaError",
    "RecordError",
    "RefusedError",
    "Result",
    "Review",
    "RunResult",
    "Sandbox",
    "SandboxError",
    "SavedTool",
    "SavedTools",
    "SecretError",
    "Sequence",
    "ServerError",
    "Snapshot",
    "StaleError",
    "Step",
    "TaskResult",
    "ToolError",
    "ToolLibrary",
    "ToolResult",
    "UsageError",
    "WaitTimeout",
    "WorkspaceError",
    "erase_tenant",
    "extract_page_data",
    "run",
    "run_browser_task",
    "run_task",
    "run_tests",
    "search_site",
]

_MODULES = {"Policy": "policy.model", "Sandbox": "sandbox.blocking", "AsyncSandbox": "sandbox.asynchronous"}
_MODULES |= {"Applied": "sandbox.results", "FinishedRun": "sandbox.changes"}
_MODULES |= {"Approval": "gateway.approvals", "Job": "gateway.job"}
_MODULES |= dict.fromkeys(("Changes", "PythonResult", "Result"), "sandbox.results")
_MODULES |= dict.fromkeys(("AsyncReview", "Review"), "workflows.review")
_MODULES |= {
    "Pool": "sandbox.blocking",
    "AsyncPool": "sandbox.pool",
    "Snapshot": "saved.snapshots",
    "erase_tenant": "sandbox.erasure",
}
_MODULES |= dict.fromkeys(
    ("extract_page_data", "run", "run_browser_task", "run_tests", "search_site"), "agents.blocking"
)
_MODULES |= {"RunResult": "agents.outcome"}
_MODULES |= {"Conversation": "agents.conversation", "ToolResult": "workflows.saved_tools.results"}
_MODULES |= dict.fromkeys(("SavedTool", "ToolLibrary"), "workflows.saved_tools.library")
_MODULES |= dict.fromkeys(("AsyncSavedTools", "SavedTools"), "workflows.saved_tools.sdk")
_MODULES |= dict.fromkeys(("AsyncSequence", "Sequence", "Step"), "workflows.sequences")
_MODULES |= dict.fromkeys(("TaskResult", "run_task"), "agents.tasks")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'fumehood' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"fumehood.{_MODULES.get(name, 'errors')}"), name)
