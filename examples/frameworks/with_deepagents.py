"""python with_deepagents.py PROVIDER:NAME REQUEST"""

import sys

from deepagents import create_deep_agent

from fumehood import Sandbox
from fumehood.integrations.deepagents import FumehoodBackend


def main(model, request):
    with Sandbox(workspace=".") as box:
        agent = create_deep_agent(model, backend=FumehoodBackend(box), system_prompt="Work in /workspace.")
        answer = agent.invoke({"messages": [{"role": "user", "content": request}]})
    print(answer["messages"][-1].text, box.changes().patch, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
