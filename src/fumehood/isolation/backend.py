"""What a tier must supply. `tests/isolation/test_backend.py` is the suite that each one passes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from fumehood.gateway.streams import Stream
from fumehood.policy.actions import Compartment

if TYPE_CHECKING:
    from fumehood.isolation.guest import Guest

USER = "agent"
HOME = "/home/agent"
WORKSPACE = "/workspace"  # the workspace itself if there is no project, else a link to it
PERSIST = "/persist"  # a named workspace, beside a project
OWN_FILES = "/run/fumehood"  # the guest's code and the gateway's certificate
Enforcement = Literal["enforced", "watched", "none"]


def at_home(path: str) -> str:
    """With a leading ~ as the sandbox's HOME."""
    return HOME + path[1:] if path.partition("/")[0] == "~" else path


@dataclass(frozen=True)
class Volume:
    """A host path that the code compartment sees.

    own:    a folder under disk/ in the scratch folder, or a named workspace; writable unless `read_only`
    shared: a host path itself; writable unless `read_only`
    layer:  a host folder that looks writable, while writes stay with the sandbox; at "/", the system
    hidden: covers a path within another volume with an empty file or folder, as `source` is one
    """

    kind: Literal["own", "shared", "layer", "hidden"]
    source: str
    target: str
    read_only: bool = False
    writes_to: str = ""  # a layer's folder for what was written, under disk/ in the scratch folder


@dataclass(frozen=True)
class Resources:
    """For the whole sandbox, browser included."""

    memory: int
    processes: int
    cpus: float | None
    disk: int


@dataclass(frozen=True)
class BootSpec:
    """What is fixed at boot. It names no policy, run or content, so a booted sandbox can wait for those."""

    home: Path  # the state folder: a place for caches, and never visible inside
    scratch: Path  # all that the sandbox writes lies below it; the caller removes it
    root_certificate: bytes
    resources: Resources
    workspace: str = WORKSPACE
    volumes: tuple[Volume, ...] = ()
    as_root: bool = False  # commands believe that they are root, to install into a system of their own
    # What `Machine.save` wrote on this tier. Starting the code compartment then restores it, as `resume`
    # does. The folder never changes, outlives the machine, and may serve many at once. The volumes hold
    # the same files as at the save, though perhaps split into other layers; a tier that saved its disks
    # uses those, and ignores what the volumes hold.
    memory: Path | None = None

    @property
    def system(self) -> Volume | None:
        """What takes the place of the host's."""
        return next((each for each in self.volumes if each.target == "/"), None)


@dataclass
class Usage:
    """As seen from outside. A value that the tier enforces itself may be left at zero."""

    memory: int = 0
    processes: int = 0
    cpu_seconds: float = 0


class Machine(ABC):
    """One sandbox's compartments. Whatever happens to the owner's process, none outlives it."""

    enforcement: dict[str, Enforcement]  # for memory, processes and cpus
    mechanism: str  # how, in a few words
    environment: dict[str, str]  # what commands need: PATH, HOME, certificates, toolchains
    volumes: tuple[Volume, ...]  # all that the code compartment sees of the host, for the record
    home_files: dict[str, bytes]  # what HOME must start with for the toolchains to work
    shell: str
    python: list[str]  # the supervisor's interpreter, for a sandbox that has no other
    direct_access: bool  # whether `own` volumes can be read from the host while the sandbox runs
    stores_memory = False  # whether it has `pause`, `resume` and `save`
    # Its stream cannot end and be replaced, so `connect` gives the same one again, and a frame marks the end.
    has_one_stream = False
    slowness = 1  # fumehood's own waits for the sandbox are this many times as long
    counts_processes = True  # if `usage` cannot, the supervisors are asked

    @abstractmethod
    async def start(self, compartment: Compartment) -> None:
        """Start a compartment's supervisor, in a network of its own with loopback alone."""

    @abstractmethod
    async def connect(self, compartment: Compartment) -> Stream:
        """A new control stream to the supervisor. The one before must have ended."""

    @abstractmethod
    def take_socket(self, compartment: Compartment) -> Stream:
        """The socket that the supervisor says it has handed over. OSError if there is none.

        A tier that has only streams starts its supervisor so that it relays instead.
        """

    @abstractmethod
    async def why_ended(self, compartment: Compartment, *, answered: bool) -> str:
        """The cause and the remedy, once a control stream has broken, before its first answer or after."""

    async def attach(self, layer: Volume) -> bool:
        """Mount a layer on a folder of the running code compartment. False if this tier cannot."""
        return False

    async def flush(self) -> None:
        """Write out what stopped commands have changed in mapped files, where reads do not see that at once."""
        return

    async def check_storable(self, guest: Guest) -> None:
        """Raises SandboxError if the compartment holds something that `pause` and `save` would fail on.

        Every command has been stopped, and the control stream still works.
        """
        return

    async def pause(self) -> None:
        """Store the code compartment's memory under the scratch folder, and give the host's memory back.

        The caller has stopped the browser and ended the control stream, so no host socket is connected.
        The files stay where they are. The meters and `destroy` work meanwhile, and `destroy` leaves the
        `own` volumes as it always does. Raises SandboxError; the caller then tries `connect`, and ends the
        sandbox if that stream is dead.
        """
        raise NotImplementedError

    async def resume(self) -> None:
        """Undo `pause`; the caller then calls `connect`. Raises SandboxError.

        Before the supervisor reads from that stream, the kernel must have the host's time and a fresh
        random seed. What lives in processes is the caller's business.
        """
        raise NotImplementedError

    async def save(self, folder: Path) -> None:
        """Write a `BootSpec.memory` into an empty folder, and run on; the caller then calls `connect`.

        It is called as `pause` is, and fails as that does. The caller has also stopped every command and
        taken the files, which a tier with direct access need not store again. One with disk images stores
        them too. The folder is renamed afterwards, and may be removed while this machine runs.
        """
        raise NotImplementedError

    @abstractmethod
    def browser_command(self) -> list[str]:
        """Chromium, as the browser compartment finds it. HostError if there is none."""

    @abstractmethod
    def hits(self) -> dict[str, int]:
        """By enforced limit, how often it has struck. Quick."""

    @abstractmethod
    def usage(self) -> Usage:
        """Blocks; safe to call from a thread."""

    @abstractmethod
    def disk_bound(self) -> int:
        """The most bytes that the sandbox can have on disk, unless others freed space as it wrote. Quick."""

    @abstractmethod
    def disk_used(self, *, at_most: int) -> int:
        """Bytes on disk. Blocks. May return `disk_bound` if that is within `at_most`."""

    @property
    @abstractmethod
    def file_owner(self) -> int | None:
        """Who must own what the host puts into an `own` volume, if not the host's own user."""

    @abstractmethod
    async def stop(self, compartment: Compartment) -> None:
        """End every process of a compartment, and return once they are gone."""

    @abstractmethod
    async def destroy(self) -> None:
        """Stop all compartments, and release all but the scratch folder. Safe to repeat."""


class Backend(ABC):
    most_default_memory = 32 << 30

    @abstractmethod
    def prepare(self, spec: BootSpec) -> Machine:
        """A machine with nothing started. Raises HostError if this host cannot confine."""

    def describe(self, home: Path) -> list[str]:
        """For `doctor`: what the tier runs on here, then each of its faults on this host, a line each.

        Raises HostError, with the remedy, if the host lacks the tier. It starts no sandbox.
        """
        return []
