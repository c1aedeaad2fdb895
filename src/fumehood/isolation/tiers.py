"""Finds a tier's backend. Each is imported only when asked for."""

import importlib

from fumehood.errors import HostError
from fumehood.isolation.backend import Backend

_BACKENDS = {"process": "ProcessBackend", "gvisor": "GvisorBackend", "vm": "VmBackend"}


def backend_for(tier: str) -> Backend:
    """Its `prepare` raises HostError, with the remedy, if this host lacks the tier. Nothing falls back."""
    try:
        module = importlib.import_module(f"fumehood.isolation.{tier}.machine")
    except ModuleNotFoundError as error:
        if error.name != f"fumehood.isolation.{tier}":
            raise
        raise HostError(
            f'this version has no "{tier}" tier, and does not fall back; use isolation "process"'
        ) from None
    backend: Backend = getattr(module, _BACKENDS[tier])()
    return backend
