"""Coding tasks. An agent does the work, and a fresh sandbox gives the verdict."""

from fumehood.agents.blocking import blocking
from fumehood.agents.tasks import task
from fumehood.agents.tasks.result import TaskResult

run_task_async = task.run_task
run_task = blocking(task.run_task)

__all__ = ["TaskResult", "run_task", "run_task_async"]
