"""The routes for a run's diff and its review."""

from typing import Annotated, Literal

from fastapi import APIRouter, Body

from fumehood.dashboard.owners import Owners
from fumehood.dashboard.replies import Reply
from fumehood.errors import UsageError
from fumehood.record.store import Store
from fumehood.review.report import Report
from fumehood.sandbox.changes import FinishedRun
from fumehood.sandbox.shown import shown
from fumehood.workflows.review import Review

_LIVE_DIFF_SECONDS = 120  # a big tree is compared byte for byte


def _told(report: Report) -> Reply:
    return Reply({"report": report, "held": report.held, "flags": len(report.flags)})


def change_routes(store: Store, owners: Owners) -> APIRouter:
    router = APIRouter(prefix="/runs/{run}")

    @router.get("/changes")
    def changes(run: str) -> Reply:
        if (found := store.find(run)).ended is None:
            return Reply(owners.ask(found.id, "changes", _LIVE_DIFF_SECONDS))
        return Reply(shown(FinishedRun(found.id).changes()))

    @router.get("/review")
    def quick(run: str) -> Reply:
        return _told(Review(run).report())

    @router.post("/review")
    def full(run: str) -> Reply:
        return _told(Review(run).run())

    @router.post("/review/{verdict}")
    def decide(
        run: str,
        verdict: Literal["accept", "reject"],
        diff: Annotated[str, Body()],
        flags: Annotated[int, Body()],
    ) -> Reply:
        """Only for the diff and the flags that the page has shown."""
        review = Review(run)
        if (now := review.report()).diff != diff or len(now.flags) != flags:
            raise UsageError("the review has changed since this page showed it; reload, and read it again")
        return _told((review.accept if verdict == "accept" else review.reject)(None, "in the dashboard"))

    return router
