"""inspect eval with_inspect.py --model PROVIDER/NAME"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


@task
def add_up():
    sample = Sample(
        "What do the numbers in numbers.txt add up to?", target="42", files={"numbers.txt": "40\n2\n"}
    )
    return Task(
        [sample], solver=[use_tools(bash(timeout=60)), generate()], scorer=includes(), sandbox="fumehood"
    )
