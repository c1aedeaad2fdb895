"""The shipped examples of templates and pools, and the template that `init` offers."""

import gzip
import os
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest
import requests
from support.servers import python_index
from support.shell import FUMEHOOD, cli, write

from fumehood import Policy

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.big
def test_the_browser_checks_an_app_on_a_seeded_database(state, tmp_path, net, capsys):
    example = shutil.copytree(EXAMPLES / "postgres", tmp_path / "shop")
    net.a.folder = python_index(tmp_path / "index")
    mirror = {
        "network": {"resolve": {"a.test": "127.0.0.1"}, "ca_files": [net.ca_file]},
        "template": {"network": {"allow": [net.a.place]}, "env": {"PIP_INDEX_URL": f"{net.a.url}/simple"}},
    }
    for _ in range(2):  # the second has the template from the cache, and nothing of the first
        runpy.run_path(example / "check.py")["check"](Policy.load(example / "fumehood.toml").widened(mirror))
        wrecked, _, restored = capsys.readouterr().out.rpartition("# In stock")
        assert "# In stock" in wrecked and "Beaker" not in wrecked and "Beaker: 12" in restored
        net.a.folder = None


@pytest.mark.big
def test_init_offers_a_database_of_the_sandboxs_own(state, project):
    dump = gzip.compress((EXAMPLES / "postgres/dump.sql").read_bytes())
    write(project, {"requirements.txt": "psycopg\n", ".gitignore": "*.gz", "my [1] dump.sql.gz": dump})
    assert "--postgres" in cli("init").stderr and "[template]\n" not in (
        project / "fumehood.toml"
    ).read_text().replace("a [template]", "")
    (project / "fumehood.toml").unlink()
    with pexpect.spawn(FUMEHOOD[0], [*FUMEHOOD[1:], "init"], timeout=60) as terminal:
        for asked, answer in (("Set that up", "y"), ("A dump", "my [1] dump.sql.gz")):
            terminal.expect(asked)
            terminal.sendline(answer)
        terminal.expect("Wrote and trusted")
        terminal.expect(pexpect.EOF)
    for _ in range(2):
        said = cli("exec", "sh", "-c", 'psql "$DATABASE_URL" -Atc "DELETE FROM products"')
        assert said.stdout == "DELETE 2\n", said.stderr


def test_the_plot_service(state):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}

    def plot(customer, code):
        form = {"data": ("d.csv", b"a,b\n1,2\n3,4\n"), "code": (None, code)}
        return requests.post(f"http://127.0.0.1:{port}/plot/{customer}", files=form)

    command = [sys.executable, "-u", EXAMPLES / "plot_service.py", str(port)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as service:
        try:
            assert b"Running" in service.stdout.readline()
            assert plot("acme", "secret = 1; open('left', 'w'); df.plot()").content.startswith(b"\x89PNG")
            refused = plot("other", "import os; assert os.listdir() == ['data.csv']; secret")
            assert (refused.status_code, "NameError" in refused.text) == (422, True)
            assert requests.delete(f"http://127.0.0.1:{port}/customers/acme").json()["run"] == 1
        finally:
            service.terminate()
    assert cli("runs", "list", "--json").stdout.count('"tenant"') == 1
