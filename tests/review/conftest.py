import pytest
from support.shell import ok, write

from fumehood import Sandbox


@pytest.fixture
def changed(project):
    """Runs a sandbox that writes these files, and gives it back closed."""

    def run(files={}, command="", *, before={}, policy=None, **flags):  # noqa: B006
        write(project, before)
        with Sandbox(policy, project, **flags) as box:
            for name, content in files.items():
                box.files.write(name, content)
            if command:
                ok(box, command)
        return box

    return run
