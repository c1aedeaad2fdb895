import pytest
from support.shell import cli, events, ok, tree

from fumehood import FinishedRun, Policy, Sandbox, SandboxError, WorkspaceError


def test_one_call_stops_keeps_revokes_discards_and_replaces(net, state, project, tmp_path, monkeypatch):
    monkeypatch.setenv("FIXED", "dummy-that-never-changes")
    issued = {
        "command": ["sh", "-c", "echo dummy-$(date +%s%N)"],
        "revoke": ["sh", "-c", f"cat > {tmp_path}/revoked"],
    }
    shop = {"url": net.a.url, "headers": {"X-Key": "{{KEY}}"}, "allow": ["GET /"]}
    policy = net.policy({"secrets": {"KEY": issued, "FIXED": {"env": "FIXED"}}, "services": {"shop": shop}})
    before, box = tree(project), Sandbox(policy, project, env={"MODE": "kept"})
    sibling = Sandbox(workspace=project, job=box.job)
    ok(sibling, "echo accomplice > app.txt")
    ok(box, f"curl -f {net.a.url}; echo backdoor > app.txt; echo implant > ~/x; curl {net.b.url}; true")

    done = box.recover()
    with done.box as new:
        assert (
            ok(new, f"curl -fso /dev/null {net.a.url}; cat app.txt; test ! -e ~/x; echo $MODE $?")
            == "one\nkept 0\n"
        )
    old_key, new_key = (each.headers["X-Key"] for each in net.a.seen)
    assert (tmp_path / "revoked").read_text() == old_key != new_key
    assert (box.is_open, sibling.is_open, done.revoked, done.reissued) == (False, False, ["KEY"], ["KEY"])
    assert [line.partition(":")[0] for line in done.to_do] == ["revoke FIXED", "reissue FIXED"]
    for each in (box, sibling):
        with pytest.raises(WorkspaceError, match="discarded"):
            FinishedRun(each.id).apply()
    assert "+accomplice" in (done.evidence.parent / sibling.id / "changes.patch").read_text()
    assert (tree(project), events(new, "recovery")[0]["replaces"]) == (before, box.id)
    assert cli("runs", "verify", box.id).returncode == cli("runs", "rm", box.id).returncode == 0
    evidence = b"".join(content for content, _ in tree(done.evidence).values())
    assert all(part in evidence for part in (b"+backdoor", b"implant", b'"deny"'))
    assert old_key.encode() not in evidence


def test_what_could_hold_the_breach_stays_out_of_the_replacement(state, project):
    with Sandbox(named_workspace="notes") as box:
        ok(box, "touch poisoned")
    done = box.recover()
    with done.box as new:
        assert (ok(new, "ls"), "notes" in done.to_do[0]) == ("", True)
    with Sandbox(workspace=project) as parent:
        done = Sandbox(workspace=project, snapshot=parent.snapshot()).recover()
    with done.box:
        assert "older than the breach" in done.to_do[0]
    with pytest.raises(SandboxError, match=r"evidence is in .* direct mode"):
        Sandbox(Policy(workspace={"mode": "direct"}), project).recover()
