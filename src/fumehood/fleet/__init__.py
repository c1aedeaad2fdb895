"""Sandboxes on many machines. Ray places them; each node runs its own, with their gateways.

An owner reserves room with Ray (`cluster`), and from then on talks to that node alone (`link`, `hosting`). It keeps
a copy of each run (`shadow`), so the commands and the dashboard of its machine work as they do for local runs.
"""

from importlib.util import find_spec

from fumehood.errors import HostError

if not (find_spec("ray") and find_spec("obstore")):
    raise HostError("a fleet needs Ray; install '.[fleet]' from fumehood's clone")

from fumehood.fleet.link import NodeLostError
from fumehood.fleet.owner import Fleet

__all__ = ["Fleet", "NodeLostError"]
