"""python with_openai_agents.py MODEL REQUEST"""

import asyncio
import sys

from agents import RunConfig, Runner
from agents.sandbox import SandboxAgent, SandboxRunConfig

from fumehood.integrations.openai_agents import FumehoodSandboxClient


async def main(model, request):
    client = FumehoodSandboxClient(workspace=".")
    # Tracing would send what the agent saw to OpenAI, whichever model it uses.
    config = RunConfig(sandbox=SandboxRunConfig(client=client), tracing_disabled=True)
    result = await Runner.run(SandboxAgent(name="Coder", model=model), request, run_config=config)
    print(result.final_output, (await client.sandboxes[-1].changes()).patch, sep="\n")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
