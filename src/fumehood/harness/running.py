"""A harness, from its policy to its command line."""

import os
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import TypedDict, Unpack

from fumehood.errors import PolicyError, UsageError
from fumehood.harness import channel, expansion, preset, program
from fumehood.isolation.backend import HOME
from fumehood.policy.model import Policy
from fumehood.policy.services import placeholder
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.blocking import Sandbox
from fumehood.sandbox.bridge import Bound, Facade, blocking, on_loop
from fumehood.sandbox.files import StrPath
from fumehood.sandbox.results import Result


class Choices(TypedDict, total=False):
    subscription: bool  # use the harness's own sign-in on this machine, in place of a key
    max_tokens: int | None


class AsyncHarness(Bound):
    """An installed agent, by its preset's name. Start its sandbox with `harness.policy`, over `workspace`."""

    def __init__(
        self,
        name: str,
        policy: Policy | None = None,
        workspace: StrPath | None = None,
        **choices: Unpack[Choices],
    ) -> None:
        super().__init__()
        policy, project = policy or Policy(), None if workspace is None else os.path.realpath(workspace)
        self.preset, source = preset.load(name, project)
        self._program = program.find(self.preset, project)
        self._sign_ins = expansion.chosen_sign_ins(
            self.preset, policy, subscription=bool(choices.get("subscription"))
        )
        self._variables = expansion.variables_of(self.preset)
        self._variables |= expansion.values_of(self._sign_ins, self._variables)
        additions = expansion.additions(self.preset, self._sign_ins, policy, self._variables)
        self._services = list(additions["services"])
        if (most := choices.get("max_tokens")) is not None:
            additions["network"]["max_tokens"] = most
        if mount := self._program.mount:
            additions["workspace"] = {"mounts": [{"source": mount, "target": mount}]}
        try:
            self.policy = policy.widened(additions)
        except PolicyError as error:
            raise PolicyError(
                str(error).replace("the options", f"the harness {name} ({source})", 1)
            ) from None

    @property
    def caveats(self) -> list[str]:
        """What its user should know before it starts."""
        title, unread = (
            self.preset.title,
            not all(self.policy.services[name].model_api for name in self._services),
        )
        untested = f"the preset for {title} has not been tested against the real program"
        blind = f"the gateway cannot read {title}'s calls, so it neither counts tokens nor refuses web tools"
        return [untested] * (not self.preset.tested) + [blind] * unread

    @on_loop
    async def command(
        self,
        box: AsyncSandbox,
        arguments: Sequence[str] = (),
        *,
        headless: bool = False,
        resume: bool = False,
    ) -> list[str]:
        """Sets the sandbox up for the harness, and returns the command that starts it there.

        With `resume`, it goes on with its last conversation in that HOME, if there is one.
        """
        if any(name not in box.policy.services for name in self._services):
            raise UsageError("this sandbox cannot reach the harness's model; start it with harness.policy")
        await self._furnish(box)
        preset, rest = self.preset, list(arguments)
        if rest and rest[0] in preset.programs:
            del rest[0]
        start = list(preset.headless) if headless else []
        if (
            rest and preset.headless and rest[0] == preset.headless[0]
        ):  # it may be a subcommand, which comes first
            start = list(preset.headless)
            del rest[0]
        if resume and (last := await self._last_conversation(box)):
            words = (preset.resume_headless if start else ()) or preset.resume
            start += expansion.filled(words, {"conversation": PurePosixPath(last).stem})
        return [self._program.path, *preset.options, *start, *rest]

    async def _last_conversation(self, box: AsyncSandbox) -> str:
        newest = ["sh", "-c", "ls -td -- $1 | head -n 1", "sh", f"{HOME}/{self.preset.conversations}"]
        return (await box.exec(newest, timeout=60)).stdout.strip()

    async def _furnish(self, box: AsyncSandbox) -> None:
        box._session.check()
        variables = {
            "workspace": box._session.workspace.path,
            "browser": channel.SCRIPT,
            "placeholder": placeholder("token"),
        }
        for name, content in expansion.home_files(
            self.preset, self._sign_ins, self._variables | variables
        ).items():
            await box.files.write(f"{HOME}/{name}", content)
        channel.offer(box)

    @on_loop
    async def run(
        self,
        box: AsyncSandbox,
        prompt: str,
        *,
        arguments: Sequence[str] = (),
        resume: bool = False,
        timeout: float | str | None = None,
    ) -> Result:
        """Runs it on a prompt, with no terminal, to its end. Its answer is on `stdout`."""
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError("the prompt is empty; say what the harness should do")
        argv = await self.command(box, arguments, headless=True, resume=resume)
        return await box.exec(argv, stdin=prompt, timeout=timeout)


class Harness(Facade[AsyncHarness]):
    """The blocking face of AsyncHarness."""

    def __init__(
        self,
        name: str,
        policy: Policy | None = None,
        workspace: StrPath | None = None,
        **choices: Unpack[Choices],
    ) -> None:
        super().__init__(core := AsyncHarness(name, policy, workspace, **choices))
        self.policy = core.policy
        self.caveats = core.caveats

    _command = blocking(AsyncHarness.command)
    _run = blocking(AsyncHarness.run)

    def command(
        self, box: Sandbox, arguments: Sequence[str] = (), *, headless: bool = False, resume: bool = False
    ) -> list[str]:
        return self._command(box._core, arguments, headless=headless, resume=resume)

    def run(
        self,
        box: Sandbox,
        prompt: str,
        *,
        arguments: Sequence[str] = (),
        resume: bool = False,
        timeout: float | str | None = None,
    ) -> Result:
        return self._run(box._core, prompt, arguments=arguments, resume=resume, timeout=timeout)
