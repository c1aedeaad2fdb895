"""Finds a tier's backend. Each is imported only when asked for."""

import importlib

from fumehood.isolation.backend import Backend

_BACKENDS = {"process": "ProcessBackend", "gvisor": "GvisorBackend", "vm": "VmBackend"}


def backend_for(tier: str) -> Backend:
    """Its `prepare` raises HostError, with the remedy, if this host lacks the tier. Nothing falls back."""
    module = importlib.import_module(f"fumehood.isolation.{tier}.machine")
    backend: Backend = getattr(module, _BACKENDS[tier])()
    return backend
