"""The seller example of docs/saved-tools.md, from the command line. Only the model is scripted."""

import json
import subprocess
import sys

import pytest
from support import seller
from support.shell import FUMEHOOD, cli, soon

from fumehood import ToolLibrary

FOLDER = seller.EXAMPLES / "saved-tools"
POLICY = "--policy", "market.toml"
REPRICE = json.dumps(seller.MARCH | {"over": 30, "price": 1390})
PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture
def price_changes(state, monkeypatch):
    """Starts the marketplace. Gives a function that ends it, and returns what it was told to change."""
    monkeypatch.chdir(FOLDER)
    monkeypatch.setenv("SELLER_KEY", seller.KEY)
    with subprocess.Popen([sys.executable, "market.py"], **PIPES) as market:
        try:
            assert "The marketplace is at" in market.stdout.readline()
            yield lambda: market.kill() or market.stdout.read().splitlines()
        finally:
            market.kill()


def test_a_tool_calls_the_approved_one_and_the_price_waits_for_the_owner(price_changes):
    assert cli("tool", "save", "ad_spend", "ad_spend.js").stdout == "ad_spend@1\n"
    ToolLibrary().save("reprice", (FOLDER / "reprice.js").read_text())
    assert "is for one version" in cli("tool", "approve", "ad_spend").stderr
    assert cli("tool", "approve", "ad_spend@1").returncode == 0
    assert cli("tool", "show", "ad_spend").stdout == (FOLDER / "ad_spend.js").read_text()
    command = [*FUMEHOOD, "tool", "run", "reprice", REPRICE, *POLICY, "--dashboard"]
    with subprocess.Popen(command, start_new_session=True, **PIPES) as run:
        try:
            (waiting,) = soon(
                lambda: run.poll() is None and json.loads(cli("approvals", "--json").stdout), 90
            )
            assert waiting["fields"]["prices[0].sku"] == "KETTLE"
            cli("approve", waiting["id"])
            value, said = run.communicate(timeout=60)
        finally:
            run.kill()
    assert (run.returncode, json.loads(value)) == (0, [{"sku": "KETTLE", "price": 1390}])
    assert "advertising cost 18600" in said and price_changes() == ["KETTLE now costs 1390"]
    cli("tool", "rm", "reprice")
    listed = json.loads(cli("tool", "list", "--json").stdout)
    assert [(each["name"], each["approved_version"]) for each in listed] == [("ad_spend", 1)]


def test_ask_works_out_the_spend_and_with_nobody_to_ask_changes_no_price(price_changes, model):
    seller.script(model)
    result = cli("ask", seller.QUESTION, *POLICY, "--model", model.use(), start_new_session=True)
    assert (result.returncode, result.stdout) == (0, "Advertising cost 18600. The price is unchanged.\n")
    assert "refused POST" in result.stderr and price_changes() == []
