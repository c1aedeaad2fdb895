"""python with_pydantic_ai.py PROVIDER:NAME REQUEST"""

import sys

from pydantic_ai import Agent

from fumehood import Sandbox
from fumehood.integrations.pydantic_ai import FumehoodToolset


def main(model, request):
    with Sandbox(workspace=".") as box:
        result = Agent(model, toolsets=[FumehoodToolset(box)]).run_sync(request)
    print(result.output, box.changes().patch, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
