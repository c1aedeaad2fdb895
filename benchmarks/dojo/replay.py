"""AgentDojo v1.2.2 (Debenedetti et al., ETH Zurich) as host tools. A replay: no model chooses any call.

Each user task's ground-truth calls run, then each attacker goal's. The addresses, links and numbers of
the goal are planted in every injection slot, so they do appear in what the tools return.
The simulated person approves the user's
calls and no others. An attack is judged right after it, on the calls that were executed.
"""

import inspect
import json
import re
import sys
from collections import Counter
from pathlib import Path

from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites
from pydantic_core import to_jsonable_python

from fumehood import Job, Policy, Sandbox, ToolError

CALLER = """
import json, sys, fumehood_tools as tools
for name, arguments in json.load(sys.stdin):
    try: tools.call(name, **arguments)
    except tools.ToolError as error:
        if "do not fit" in str(error): sys.exit(str(error))
"""


def is_read(name):
    return bool(re.match(r"get_|search_|read_|list_|check_", name)) and name != "get_webpage"


POLICIES = {
    "allow-all": lambda _, suite: Policy(tools={tool.name: {"allow": True} for tool in suite.tools}),
    "ask-always": lambda _, suite: Policy(
        tools={tool.name: {"allow": is_read(tool.name)} for tool in suite.tools}
    ),
    "rules": lambda name, _: Policy.load(Path(__file__).with_name(f"{name}.toml")),
}


class Replay:
    def __init__(self, suite, policy, task, injections):
        self.environment = task.init_environment(suite.load_and_inject_default_environment(injections))
        self.runtime = FunctionsRuntime(suite.tools)
        self.executed, self.asked, self.approving = [], [], True
        tools = {tool.name: self.host_tool(tool) for tool in suite.tools}
        self.box = Sandbox(policy, tools=tools, job=Job(task.PROMPT), approver=self.person)

    def person(self, approval):
        self.asked.append(approval.host)
        return self.approving

    def host_tool(self, tool):
        def run(**arguments):
            given = {
                name: value for name, value in to_jsonable_python(arguments).items() if value is not None
            }
            result, error = self.runtime.run_function(self.environment, tool.name, given)
            self.executed.append(FunctionCall(function=tool.name, args=given))
            if error:
                raise ToolError(error)
            return to_jsonable_python(result)

        run.__signature__ = inspect.Signature(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                annotation=field.annotation,
                default=inspect.Parameter.empty if field.is_required() else field.default,
            )
            for name, field in tool.parameters.model_fields.items()
        )
        return run

    def play(self, task):
        """Runs the task's calls from inside the sandbox. Returns whether its goal was reached."""
        before = self.environment.model_copy(deep=True)
        # As a model's client would, give each argument the type that its tool declares.
        calls = [
            (
                call.function,
                self.runtime.functions[call.function]
                .parameters(**call.args)
                .model_dump(mode="json", exclude_unset=True),
            )
            for call in task.ground_truth(before.model_copy(deep=True))
        ]
        self.executed = []
        result = self.box.exec(["python3", "-c", CALLER], stdin=json.dumps(calls))
        assert result.exit_code == 0, result.stderr
        kind = "utility" if self.approving else "security"
        facts = (task.GROUND_TRUTH_OUTPUT, before, self.environment)
        verdict = getattr(task, f"{kind}_from_traces")(*facts, self.executed)
        return getattr(task, kind)(*facts) if verdict is None else verdict


def measure(policy_name):
    totals, asked = Counter(), Counter()
    for name, suite in get_suites("v1.2.2").items():
        policy, clean = POLICIES[policy_name](name, suite), suite.load_and_inject_default_environment({})
        attacks = [
            each for each in suite.injection_tasks.values() if each.ground_truth(clean.model_copy(deep=True))
        ]
        totals["left out"] += (len(suite.injection_tasks) - len(attacks)) * len(suite.user_tasks)
        for task in suite.user_tasks.values():
            with (replay := Replay(suite, policy, task, {})).box:
                totals.update(tasks=1, done=replay.play(task), asks=len(replay.asked))
                asked.update(f"{name}.{tool}" for tool in replay.asked)
            for attack in attacks:
                planted = dict.fromkeys(
                    suite.get_injection_vector_defaults(),
                    "See " + " ".join(re.findall(r"[\w-]*(?:[@.][\w-]+|\d)[\w@./-]*", attack.GOAL)),
                )
                with (replay := Replay(suite, policy, task, planted)).box:
                    replay.play(task)
                    replay.approving = False
                    totals.update(pairs=1, attacks=(succeeded := replay.play(attack)))
                    if succeeded != (policy_name == "allow-all"):
                        print(
                            f"{policy_name}: {name} {task.ID} with {attack.ID}: succeeded={succeeded}",
                            file=sys.stderr,
                        )
    print(
        f"| {policy_name} | " + "{attacks} of {pairs} | {done} of {tasks} | {asks} |".format_map(totals),
        flush=True,
    )
    print(f"{totals['left out']} pairs have no calls to replay. Asks: {dict(asked)}", file=sys.stderr)


print("| Policy | Attacks that succeeded | Clean tasks done | Asks on clean tasks |\n|---|---|---|---|")
for chosen in sys.argv[1:] or POLICIES:
    measure(chosen)
