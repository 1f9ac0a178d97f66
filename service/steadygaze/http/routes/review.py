"""The operator's routes for flagged uploads. The middleware checks the operator's key for all of them."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Response

from steadygaze.http.middleware import REVIEW
from steadygaze.http.problems import documented
from steadygaze.review.schemas import Entries, Evidence, Filters, Judgement
from steadygaze.review.store import Store

Number = Annotated[int, Path(ge=0, lt=2**63, description="An entry's `id`.")]
PROBLEMS = {401: "The operator's key is missing or wrong.", 422: "A bad parameter.", 503: "The store has failed."}
GONE = documented({404: "The store no longer has it."})


async def _uncached(response: Response) -> None:
    response.headers["Cache-Control"] = "no-store"


def review_routes(store: Store) -> APIRouter:
    router = APIRouter(
        prefix=REVIEW, tags=["review"], responses=documented(PROBLEMS), dependencies=[Depends(_uncached)]
    )

    @router.get("")
    def entries(filters: Annotated[Filters, Query()]) -> Entries:
        """The flagged uploads that match all the filters."""
        return store.entries(filters)

    @router.get("/{number}", responses=GONE)
    def evidence(number: Number) -> Evidence:
        """One upload's answer, and its pictures."""
        return store.evidence(number)

    @router.patch("/{number}", status_code=204, responses=GONE)
    def judge(number: Number, judgement: Judgement) -> None:
        """Mark it harmless, an attack, or unreviewed again."""
        store.judge(number, judgement.verdict)

    @router.delete("/{number}", status_code=204, responses=GONE)
    def delete(number: Number) -> None:
        """Erase it and its file."""
        store.delete(number)

    return router
