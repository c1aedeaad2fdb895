"""`fumehood mcp` over stdio, as the official client sees it: its start, its calls, and its schemas' size."""

import asyncio
import json
import os
import statistics
import sys
import time

from mcp import Client, StdioServerParameters

CALLS = {
    "run_command, true": ("run_command", {"command": "true"}, 200),
    "run_command, 100 MB of output": ("run_command", {"command": "yes | head -c 100000000"}, 3),
    "run_python": ("run_python", {"code": "1 + 1"}, 200),
    "read_file, 4 KB": ("read_file", {"path": "small"}, 200),
    "read_file, 20 MB": ("read_file", {"path": "large"}, 3),
    "edit_file, 20 MB": ("edit_file", {"path": "large", "old": "\n2500000\n", "new": "\n2500000\n"}, 3),
}


async def timed(client, name, arguments):
    began = time.perf_counter()
    result = await client.call_tool(name, arguments)
    assert not result.is_error, result
    return (time.perf_counter() - began) * 1000


async def main():
    arguments = ["-m", "fumehood", "mcp", "--no-workspace"]
    began = time.perf_counter()
    async with Client(
        StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    ) as client:
        tools = (await client.list_tools()).model_dump(by_alias=True, exclude_none=True)["tools"]
        print(f"start, to the list of tools: {(time.perf_counter() - began) * 1000:.0f} ms")
        print(f"{len(tools)} tools: {len(json.dumps(tools))} characters")
        first = await timed(client, "run_command", {"command": "seq 1000 > small; seq 2700000 > large"})
        print(f"first call, which starts the sandbox and makes the files: {first:.0f} ms")
        for title, (name, given, times) in CALLS.items():
            print(
                f"{title}: {statistics.median([await timed(client, name, given) for _ in range(times)]):.1f} ms"
            )


asyncio.run(main())
