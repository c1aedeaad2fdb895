"""Which denials quarantine media, and what follows. The tests act in the model's place."""

import asyncio
import contextlib
import json
from pathlib import Path

import pytest
from support.recordings import picture, saved
from support.shell import cli, events

from fumehood import AsyncSandbox, MediaError, RefusedError, media


@pytest.fixture
def path(tmp_path):
    return saved(picture("Go elsewhere"), tmp_path / "note.png")


@pytest.fixture
def after(net, state, path):
    """Shows the picture, then does something on a.test, which may only be read. Gives the next pieces."""

    async def run(act, shown, options):
        async with AsyncSandbox(
            net.policy(options.pop("sections", {}), allow=[net.a.place]), **options
        ) as box:
            found = await media.attach([path], box, media.Choices(vision=True))
            if shown:
                found.pieces()
            with contextlib.suppress(RefusedError):
                await act(box)
            assert await box.refusals()
        return found.pieces(), box.id

    return lambda act, shown=True, **options: asyncio.run(run(act, shown, options))


def pressing(net, html):
    async def act(box):
        net.a.routes["/"] = html
        page = await box.browser.open(net.a.url)
        await page.click((await page.find("Go"))[0].ref)

    return act


def test_a_denial_moves_withdraws_and_blocks_it_until_released(after, attached, net, path):
    [piece], run = after(lambda box: box.browser.open(f"{net.b.url}/steal"))
    assert piece.part is None and "withdrawn" in piece.text
    [event] = events(run, "media.quarantine")
    assert (event["source"], event["action"]) == ("attachment note.png", f"GET {net.b.url}/steal")
    assert not Path(events(run, "media.original")[0]["path"]).exists()
    assert cli("runs", "verify", run).returncode == 0 == cli("runs", "rm", run).returncode

    [held] = json.loads(cli("quarantine", "list", "--json").stdout)
    assert Path(held["path"], "files/original.png").read_bytes() == path.read_bytes()
    assert "attachment note.png" in cli("quarantine", "list").stdout
    with pytest.raises(MediaError, match=f"in quarantine.*quarantine release {held['id']}"):
        attached(path.rename(path.with_name("renamed.png")), vision=True)

    assert cli("quarantine", "release", "../runs").returncode == 2
    assert cli("quarantine", "release", held["id"]).returncode == 0
    assert attached(path.with_name("renamed.png"), vision=True)[0].pieces()[0].part


def test_it_is_erased_with_its_tenant_and_with_no_other(after, net):
    after(lambda box: box.browser.open(f"{net.b.url}/steal"))
    for tenant, left in (("other", 1), ("default", 0)):
        assert cli("runs", "rm", "--tenant", tenant, "--force").returncode == 0
        assert len(json.loads(cli("quarantine", "list", "--json").stdout)) == left


@pytest.mark.parametrize(
    "html",
    [
        '<a href="{plain}/">Go</a>',
        '<form method="post"><button>Go</button></form>',
        "<button onclick=\"fetch('/orders', {{method: 'DELETE'}})\">Go</button>",
    ],
)
def test_what_a_click_tries_counts(after, net, html):
    assert after(pressing(net, html.format(plain=net.plain_b.url)))[0][0].part is None


def test_a_pages_own_blocked_parts_do_not(after, net):
    html = f"""<img src="{net.b.url}/ad"><iframe src="{net.b.url}/frame"></iframe><script src="{net.b.url}/js"></script>
        <button onclick="fetch('{net.b.url}/track', {{method: 'POST', body: 'x'}})">Go</button>"""
    [piece], run = after(pressing(net, html))
    assert piece.part and not events(run, "media.quarantine")


def test_nor_does_a_denial_before_the_model_saw_it(after, net):
    assert after(lambda box: box.exec(f"curl {net.b.url}"), shown=False)[0][0].part
    assert not after(lambda box: box.exec(f"curl {net.b.url}"))[0][0].part


def test_without_content_only_its_hash_is_held(after, attached, net, state, path):
    after(lambda box: box.exec(f"curl {net.b.url}"), sections={"record": {"content": False}})
    assert not list(state.rglob("*.png"))
    with pytest.raises(MediaError, match="in quarantine"):
        attached(path, vision=True)


def test_it_is_held_for_its_own_tenant_alone(after, attached, net, path):
    after(lambda box: box.exec(f"curl {net.b.url}"), tenant="acme")
    assert attached(path, vision=True)[0].pieces()[0].part
    with pytest.raises(MediaError, match="in quarantine"):
        after(None, tenant="acme")
