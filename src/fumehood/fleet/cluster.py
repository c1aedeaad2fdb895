"""All that an owner asks of Ray: room for a sandbox, and the way to the node that has it."""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import AsyncIterator, Iterable
from typing import Any

from fumehood.errors import QuotaError, ServerError, UsageError
from fumehood.fleet import fence, launch
from fumehood.fleet.messages import Card
from fumehood.gateway.own_ports import is_here
from fumehood.policy.model import Policy
from fumehood.policy.sections import TIERS
from fumehood.policy.units import Size
from fumehood.text import one_line
from fumehood.threads import offload

NAMESPACE = "fumehood-3"  # the number is that of `messages`
_LEAST_CPUS = 0.01  # for a sandbox with no limit, which mostly waits for its agent
_CONNECT_SECONDS = 10
_LOOK_SECONDS = 0.5
_lock = threading.Lock()
_joined = ""


def own_address(address: str) -> str:
    """The one that the head sees. This also fails in seconds, where Ray would try for minutes."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536 or "/" in host:
        raise UsageError(
            f'{one_line(address)!r} is not the address of a head; write one such as "10.0.0.1:6379"'
        )
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as probe:
            head = str(probe.getpeername()[0])
            return head if is_here(head) else str(probe.getsockname()[0])  # 127.0.0.2 would see 127.0.0.1
    except (OSError, UnicodeError) as error:
        raise ServerError(f"no fleet answers at {address}: {error}; check that its head is running") from None


class _NoFolders(list[str]):
    def extend(self, _: Iterable[str]) -> None:
        """Ray adds this process's folder, which may be a project, to where a node's process imports from."""


def _discreet_job() -> Any:
    """Ray would tell the head our command line, secrets and all, and under `uv run` upload the whole folder."""
    from ray._private import ray_constants, utils
    from ray.job_config import JobConfig

    utils.get_entrypoint_name = lambda: "fumehood"
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    job = JobConfig()
    job._py_driver_sys_path = _NoFolders()
    return job


def connect(address: str) -> None:
    """Blocks. Ray has one connection for a process, so it lasts as long as the process does."""
    global _joined
    with _lock:
        if _joined == address:
            return
        if _joined:
            raise UsageError(f"this process is in the fleet at {_joined}, and Ray allows it no second one")
        launch.require_token()
        own = own_address(address)
        import ray

        if not ray.is_initialized():  # or this is a job of Ray's, which has connected by itself
            launch.keep_quiet(own)
            try:
                job = _discreet_job()
                ray.init(
                    address, job_config=job, log_to_driver=False, logging_level="ERROR", _node_ip_address=own
                )
            except (ray.exceptions.RayError, OSError, RuntimeError) as error:
                raise ServerError(
                    f"cannot join the fleet at {address}: {one_line(str(error), 300)}. Check the token, and that this "
                    f"machine is in the fleet: `fumehood fleet start {own} --join {address} --sandboxes 0`"
                ) from None
        _joined = address


def needs_of(policy: Policy, *, browser: bool) -> dict[str, float]:
    abilities = [policy.isolation, *["browser"] * browser]
    sizes = {"memory": float(policy.limits.memory or 0), "CPU": policy.limits.cpus or _LEAST_CPUS}
    return sizes | {launch.resource(each): 1 for each in abilities}


def has(ability: str) -> bool:
    """Blocks."""
    import ray

    return launch.resource(ability) in ray.cluster_resources()


def hosts() -> list[str]:
    """Blocks. The living nodes that take sandboxes."""
    import ray

    offers = set(map(launch.resource, TIERS))
    return [each["NodeID"] for each in ray.nodes() if each["Alive"] and offers & set(each["Resources"])]


def machines() -> list[str]:
    """Blocks. The addresses of the head and of every living node."""
    import ray

    try:
        head = ray.get_runtime_context().gcs_address.rpartition(":")[0].strip("[]")
        names = {head, *(each["NodeManagerAddress"] for each in ray.nodes() if each["Alive"])}
        return [str(found[4][0]) for name in names for found in socket.getaddrinfo(name, None)]
    except (ray.exceptions.RayError, OSError) as error:
        raise ServerError(
            f"the fleet's machines are unknown: {one_line(str(error), 300)}; check its head"
        ) from None


def open_ports() -> range:
    """Blocks. Of this machine's loopback."""
    import ray

    label = ray.get_runtime_context().get_node_labels().get(fence.LABEL)
    return fence.port_range(label or os.environ.get(fence.VARIABLE, ""))


@contextlib.asynccontextmanager
async def room(needs: dict[str, float], seconds: float) -> AsyncIterator[str]:
    """Gives a node's id. A placement group holds the room without a worker, and the autoscaler sees it wait."""
    import ray

    groups: list[Any] = []  # filled in the thread, so that a cancelled caller still gives the room back
    try:
        await offload(lambda: groups.append(ray.util.placement_group([needs])))
        try:
            async with asyncio.timeout(min(seconds, 1e9)):
                await groups[0].ready()
                while not (
                    node := await offload(_node_of, groups[0])
                ):  # it has died since, and Ray looks anew
                    await asyncio.sleep(_LOOK_SECONDS)
        except TimeoutError:
            abilities = " and ".join(name for name in needs if name not in ("memory", "CPU"))
            raise QuotaError(
                f"no node had {Size(needs['memory'])}, {needs['CPU']:g} CPUs and {abilities} free within "
                f"{seconds:g} s; add a node, ask for less, or wait for longer"
            ) from None
        yield node
    except ray.exceptions.RayError as error:
        raise ServerError(f"the fleet's head failed: {one_line(str(error), 300)}; check it") from None
    finally:
        for group in groups:  # without waiting: a head that is gone would hold up the sandbox's end
            with contextlib.suppress(RuntimeError):  # Python is exiting
                threading.Thread(target=_give_back, args=[group], daemon=True).start()


def _node_of(group: Any) -> str:
    import ray

    return str(ray.util.placement_group_table(group)["bundles_to_node_id"][0])


def _give_back(group: Any) -> None:
    import ray

    with contextlib.suppress(ray.exceptions.RayError, OSError):  # it goes with this process at the latest
        if ray.is_initialized():
            ray.util.remove_placement_group(group)


def _actor(node: str) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from fumehood.fleet.node import Node

    return (
        ray.remote(Node)
        .options(
            name=f"node-{node}",
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )
        .remote()
    )


async def card_of(node: str) -> Card:
    """Starts the node's one process, unless it is running. Twice, since an idle one may just be leaving."""
    import ray

    failure: Exception | None = None
    for _ in range(2):
        try:
            return Card(*await (await offload(_actor, node)).card.remote())
        except (ray.exceptions.RayError, ValueError) as error:  # the second, if it left between two look-ups
            failure = error
    cause = str(failure).strip().rpartition(os.linesep)[2]
    raise ServerError(f"the node {node[:12]} cannot host sandboxes: {one_line(cause, 400)}")


def disconnect() -> None:
    """Blocks. Before the cluster is taken down, since Ray ends a process whose head has gone."""
    global _joined
    import ray

    with _lock:
        ray.shutdown()
        _joined = ""
