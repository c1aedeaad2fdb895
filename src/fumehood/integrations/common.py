"""What every adapter must do in the same way."""

from fumehood.isolation.backend import USER
from fumehood.isolation.process.keeper import INSIDE_ID
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.blocking import Sandbox
from fumehood.sandbox.results import Result
from fumehood.text import one_line

# The SDK raises for it. Here a model typed it, so it is told, and its run goes on.
NUL_PROBLEM = "fumehood: a command cannot hold a NUL character; write it as an escape, such as \\0 for printf"


def core_of(box: Sandbox | AsyncSandbox) -> AsyncSandbox:
    return box._core if isinstance(box, Sandbox) else box


def limit_notice(result: Result) -> str:
    """For the end of the output: a bare 137 would not tell a model what to do differently."""
    return f"\nfumehood: {result.message}\n" if result.limit else ""


def user_problem(user: str | None) -> str | None:
    if user in (None, USER, str(INSIDE_ID)):
        return None
    return f"a fumehood sandbox has one user, {USER}, and cannot act as {one_line(str(user))}; name no user"
