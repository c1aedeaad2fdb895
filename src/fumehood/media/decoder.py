"""A throwaway sandbox for one file. Decoders are large C programs, and the file may have been made to break them."""

import contextlib
import os
import site
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import msgspec

from fumehood.errors import FumehoodError, MediaError
from fumehood.isolation.process.summon import PYTHON
from fumehood.policy.model import Policy
from fumehood.record.store import Store
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.text import one_line
from fumehood.threads import offload

_SCRIPTS = Path(__file__).with_name("inside")
_LARGEST_REPLY = "16MiB"  # two hours of speech take under one
# Its run is removed at once, so its end must not push older runs out of the record.
_RECORD = {"content": False, "keep": {"runs": 1 << 22, "size": 1 << 60}}


def _libraries() -> list[str]:
    """Where our own Python finds packages: not sys.path, which can hold the project."""
    folders = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    return [folder for folder in folders if os.path.isdir(folder)]


class Decoder:
    def __init__(self, box: AsyncSandbox, path: str) -> None:
        self.box = box
        self._path = path

    async def run[T](self, script: str, reply: type[T], **arguments: object) -> T:
        """What comes back is as hostile as the file, so it is only ever parsed into `reply`."""
        result = await self.box.exec(
            [PYTHON, "-S", "-P", "-m", f"inside.{script}", msgspec.json.encode(arguments).decode()],
            # Threads that spin while they wait are several times slower on a busy machine.
            env={"PYTHONPATH": self._path, "OMP_WAIT_POLICY": "PASSIVE"},
            limits={"output": _LARGEST_REPLY},
        )
        if result.exit_code:
            last_line = result.stderr.strip().rpartition("\n")[2]
            crash = f"its decoder ended with code {result.exit_code}; save it again in another format"
            raise MediaError(one_line(result.message or last_line or crash, 500))
        try:
            return msgspec.json.decode(result.stdout_bytes, type=reply)
        except msgspec.DecodeError, UnicodeDecodeError:
            raise MediaError("its decoder gave a broken answer; save it again in another format") from None

    async def read(self, name: str, most: int) -> bytes:
        if (size := (info := await self.box.files.stat(name)).size) > most or info.kind != "file":
            raise MediaError(f"it comes to {size:,} bytes, and at most {most:,} are sent; attach less of it")
        return await self.box.files.read(name)


@contextlib.asynccontextmanager
async def decoder_for(owner: Policy, files: Mapping[str, str] = {}) -> AsyncIterator[Decoder]:
    """It has the owner's tier and resources, and no network, project, secret or variable.

    `files` are mounted read-only: a path inside, and the host's.
    """
    libraries = {f"/media/libraries/{number}": folder for number, folder in enumerate(_libraries())}
    mounts = {"/media/inside": str(_SCRIPTS), **libraries, **files}
    limits = owner.limits
    policy = Policy(
        isolation=owner.isolation,
        workspace={"mounts": [{"source": source, "target": target} for target, source in mounts.items()]},
        limits={
            "memory": limits.memory and int(limits.memory),
            "cpus": limits.cpus,
            "disk": int(limits.disk),
        },
        record=_RECORD,
    )
    box = AsyncSandbox(policy, title="decoding an attachment")
    try:
        async with box:
            yield Decoder(box, ":".join(["/media", *libraries]))
    finally:
        with contextlib.suppress(FumehoodError):  # it may never have started
            await offload(_forget, box.id)


def _forget(run: str) -> None:
    """The run that asked has what matters on record, and `last` must go on meaning that one."""
    store = Store()
    if found := store.get(run):
        store.remove(found)
