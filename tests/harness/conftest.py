import pytest
from support.providers import Providers
from support.shell import write


@pytest.fixture
def providers(net, monkeypatch):
    servers = Providers(net)
    monkeypatch.setenv("HTTPS_PROXY", servers.proxy)
    return servers


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(folder := write(tmp_path / "home", {".profile": ""})))
    return folder
