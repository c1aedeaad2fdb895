import pytest

from fumehood import Sandbox


@pytest.fixture
def show(net):
    """Opens HTML at a.test, in a sandbox that may write to a.test and b.test unless a policy is given."""
    boxes = []

    def show(html, policy=None, **options):
        net.a.routes["/"] = html
        boxes.append(box := Sandbox(policy or net.policy(write=[net.a.place, net.b.place]), **options))
        page = box.browser.open(net.a.url)
        page.box, page.ref = box, lambda text, **more: page.find(text, **more)[0].ref
        return page

    yield show
    for box in boxes:
        box.close()
