import pytest
from support import keys
from support.github import GitHub
from support.shell import cli, events, record_text, sh, tree, write

from fumehood import HeldError, PublishError, Review, Sandbox, SecretError, UsageError

TOKEN = "dummy-token-for-the-loopback-server"


@pytest.fixture
def hub(net, state, project, tmp_path, monkeypatch):
    write(project, {"lib/a.txt": "a\n", "lib/gone.txt": "gone\n"})
    sh("git init -q; git add .; git commit -qm first; git clone -q --bare . ../hub.git")
    sh("git remote add origin git@a.test:team/app.git")
    monkeypatch.setenv("GH_TOKEN", TOKEN)
    hub = GitHub(site := net.site("a.test", "https"), tmp_path / "hub.git", TOKEN)
    hub.policy = net.policy(
        {"review": {"test": "env; cat /proc/*/environ 2>&1; true", "github": {"api": site.url}}}
    )
    yield hub
    net.sites.remove(site)


def move_on(command):
    sh(f"git clone -q ../hub.git ../other; cd ../other; {command}; git commit -qam later; git push -q")


def test_the_reviewed_diff_becomes_a_branch_and_a_pull_request(hub, changed, project, tmp_path, state):
    files = {"app.txt": "two\n", "new/é #1.bin": b"\0\xff", "empty": "", "run": "é\r\n"}
    box = changed(files, "rm lib/gone.txt; chmod +x run; ln -s lib/a.txt link", policy=hub.policy)
    write(project, {"mine.txt": "not for anyone else"})
    result = cli("pr", "last", "--title", "Count to two", "--draft")
    assert (result.returncode, result.stdout) == (0, "https://a.test/team/app/pull/1\n"), result.stderr
    (pull,) = hub.pulls
    assert (pull["title"], pull["head"], pull["base"], pull["draft"]) == (
        "Count to two",
        f"fumehood/{box.id}",
        "main",
        True,
    )
    assert events(box, "pr")[-1]["diff"] in pull["body"]
    assert "passed in a fresh sandbox" in pull["body"]
    sh(f"git clone -qb {pull['head']} ../hub.git ../pulled; rm -rf ../pulled/.git .git mine.txt")
    box.apply()
    assert tree(tmp_path / "pulled") == tree(project)
    kept = b"".join(path.read_bytes() for path in state.glob("runs/*/review-*"))
    assert b"PATH=" in kept
    assert TOKEN not in pull["body"] + record_text(box) + result.stderr + kept.decode()


def test_a_held_change_is_not_sent_and_a_yes_for_the_project_does_not_publish_it(hub, changed):
    box = changed({"key": keys.AWS}, policy=hub.policy)
    Review(box.id).accept()
    with pytest.raises(HeldError, match="--target pr"):
        Review(box.id).pull_request()
    assert hub.site.seen == []
    assert cli("review", "--target", "pr", "--accept").returncode == 0
    Review(box.id).pull_request()
    assert "**accepted**" in hub.pulls[0]["body"]
    assert keys.AWS not in hub.pulls[0]["body"]


def test_a_base_that_has_moved_on_loses_nothing(hub, changed):
    box, start = changed({"app.txt": "two\n"}, policy=hub.policy), hub.git("rev-parse", "main")
    move_on("echo theirs >> app.txt")
    assert hub.git("rev-parse", f"{Review(box.id).pull_request().commit}^") == start


def test_the_owners_unpushed_edits_are_not_published(hub, changed):
    box = changed(command="echo more >> app.txt", before={"app.txt": "private\n"}, policy=hub.policy)
    with pytest.raises(PublishError, match=r"other versions of app\.txt"):
        Review(box.id).pull_request()
    assert {each.method for each in hub.site.seen} == {"GET"}


def test_a_folder_of_a_larger_checkout(hub, project):
    with Sandbox(hub.policy, project / "lib") as box:
        box.files.write("a.txt", "b\n")
    assert hub.git("diff", "--name-only", "main", Review(box.id).pull_request().branch) == "lib/a.txt"


def test_it_can_be_repeated_and_never_moves_a_branch(hub, changed):
    review, main = Review(changed({"app.txt": "two\n"}, policy=hub.policy).id), hub.git("rev-parse", "main")
    with pytest.raises(PublishError, match="exists already"):
        review.pull_request(branch="main")
    hub.failing = "/pulls"
    with pytest.raises(PublishError, match="502"):
        review.pull_request()
    hub.failing = None
    assert review.pull_request() == review.pull_request()
    assert (len(hub.pulls), hub.git("rev-parse", "main")) == (1, main)


def test_the_token_and_the_repository(hub, changed, monkeypatch):
    run = changed({"app.txt": "two\n"}, policy=hub.policy).id
    monkeypatch.setenv("GH_TOKEN", "a-wrong-one")
    with pytest.raises(PublishError, match="Bad credentials; check the token"):
        Review(run).pull_request()
    monkeypatch.delenv("GH_TOKEN")
    with pytest.raises(SecretError, match="export GH_TOKEN"):
        Review(run).pull_request()
    named = {"secrets": {"HUB": {"command": ["echo", TOKEN]}}, "review": {"github": {"token": "HUB"}}}
    sh("git remote set-url origin https://b.test/team/app")
    with pytest.raises(UsageError, match="--repo"):
        Review(run, hub.policy.widened(named)).pull_request()
    assert Review(run, hub.policy.widened(named), repository="team/app").pull_request().number == 1


def test_files_that_are_home_already_are_published_too(hub, changed):
    box = changed({"app.txt": "two\n", "b.txt": "b\n"}, policy=hub.policy)
    box.apply(skip=["b.txt"])
    assert hub.git("diff", "--name-only", "main", Review(box.id).pull_request().branch) == "app.txt\nb.txt"


def test_a_rejected_diff_is_not_published(hub, changed):
    box = changed({"app.txt": "two\n"}, "git commit -qam two", policy=hub.policy)
    Review(box.id).reject("the owner")
    with pytest.raises(HeldError, match="the owner rejected"):
        Review(box.id).pull_request()
    assert not hub.pulls
    Review(box.id, target="pr").accept()
    assert Review(box.id).pull_request().number == 1
