"""The command line."""

import os
import sys


def main() -> None:
    if sys.platform != "linux":
        sys.exit("fumehood: this is not Linux, whose kernel does the confining; use WSL2 or a Linux VM")
    if sys.argv[1:2] in (["exec"], ["read"], ["run"], ["testmd"]):
        from fumehood.isolation.process.summon import keeper

        keeper()  # it starts on another core while this process imports
    import gc

    gc.disable()  # imports make no garbage, and looking for it costs a tenth of the start
    from fumehood.cli.app import run

    code = run(sys.argv[1:])
    # Everything is closed and on record by now; tearing the interpreter down would only take time.
    os._exit(code)
