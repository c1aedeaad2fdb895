"""A service at a.test whose key is a dummy, beside a b.test that may be written to."""

import pytest

KEY = "Dummy p@ss/42+key"
STATUS = "curl -s -o /dev/null -w '%{http_code}' "
JSON = "-H 'Content-Type: application/json' "


@pytest.fixture
def shop(net, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", KEY)

    def policy(sections=None, network=None, /, **service):
        usual = {"url": net.a.url, "headers": {"Authorization": "Bearer {{SHOP_KEY}}"}, "allow": ["GET /**"]}
        whole = {"secrets": {"SHOP_KEY": {"env": "SHOP_KEY"}}, "services": {"shop": usual | service}}
        return net.policy(whole | (sections or {}), **{"write": [net.b.place]} | (network or {}))

    return policy
