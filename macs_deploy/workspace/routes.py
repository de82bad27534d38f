"""The server's addresses. A client names patches by key and jobs by kind, and never a path."""

import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from macs_core.errors import MacsError, TransientError, require
from macs_deploy.workspace import views
from macs_deploy.workspace.coach import Coach
from macs_deploy.workspace.desk import Desk
from macs_deploy.workspace.journal import Entry, Name, Tag

PAGE = Path(__file__).with_name("page")
PICTURES = ("image", "before", "after")


class Visit(BaseModel):
    tab: Tag
    name: Name
    key: Tag | None = None
    """The patch that the tab shows, or wants."""


class Deed(BaseModel):
    key: Tag
    seen: int = Field(ge=0)
    start: Tag
    entry: Entry


class Order(BaseModel):
    kind: Literal["learn", "rank", "measure", "compare", "membranes", "neurons", "view"]
    stop: bool = False
    section: int | None = Field(default=None, ge=0, le=1 << 21)


Body = TypeVar("Body", bound=BaseModel)


def make_app(desk: Desk, coach: Coach, token: str) -> Starlette:
    def status(visit: Visit) -> dict[str, Any]:
        desk.sit(visit.tab, visit.name, visit.key)
        facts = views.status_view(desk, coach)
        if visit.key:
            seen, others = (
                len(desk.card(visit.key).journal.entries),
                desk.others_at(visit.key, visit.name),
            )
            facts["patch"] = {"key": visit.key, "seen": seen, "others": others}
        return facts

    def open_patch(visit: Visit) -> dict[str, Any]:
        """Without a key, the annotator's next one."""
        if not (key := visit.key or desk.next_for(visit.tab, visit.name)):
            coach.wake()
            return {"patch": None}
        desk.sit(visit.tab, visit.name, key)
        with desk.draft(key, renew=True) as draft:
            return {"patch": views.patch_view(draft)}

    def act(deed: Deed) -> dict[str, Any]:
        notice = desk.act(deed.key, deed.entry, deed.seen, deed.start)
        if deed.entry.action != "stroke":
            coach.wake()
        with desk.draft(deed.key) as draft:
            return {"patch": views.patch_view(draft), "notice": notice}

    def overview(visit: Visit) -> dict[str, Any]:
        coach.wake(overview=True)
        return views.overview(desk, coach)

    def job(order: Order) -> dict[str, Any]:
        coach.stop(order.kind) if order.stop else coach.ask(order.kind, order.section)
        return views.status_view(desk, coach)

    def section(request: Request) -> Response:
        require((index := request.path_params["index"]) <= 2, "A patch has three sections.")
        image = views.section_image(desk.card(request.path_params["key"]), index)
        return Response(image, media_type="image/png", headers=_KEEP)

    def thumbnail(request: Request) -> Response:
        image = views.thumbnail(desk.card(request.path_params["key"]))
        return Response(image, media_type="image/jpeg", headers=_KEEP)

    def picture(request: Request) -> Response:
        name = next((n for n in PICTURES if n == request.path_params["name"]), None)
        require(name and desk.project.kept(f"{name}.jpg").exists(), "There is no such picture.")
        return FileResponse(desk.project.kept(f"{name}.jpg"))

    routes = [
        _posted("/api/status", Visit, status),
        _posted("/api/open", Visit, open_patch),
        _posted("/api/act", Deed, act),
        _posted("/api/overview", Visit, overview),
        _posted("/api/job", Order, job),
        Route("/sections/{key}/{index:int}.png", section),
        Route("/thumbnails/{key}.jpg", thumbnail),
        Route("/pictures/{name}.jpg", picture),
        Mount("/", StaticFiles(directory=PAGE, html=True)),
    ]
    handlers: dict[Any, Any] = dict.fromkeys((MacsError, OSError, ValidationError), _refusal)
    return Starlette(routes=[Mount(f"/{token}", routes=routes)], exception_handlers=handlers)


_KEEP = {"Cache-Control": "private, max-age=3600"}


def _posted(path: str, kind: type[Body], answer: Callable[[Body], dict[str, Any]]) -> Route:
    async def endpoint(request: Request) -> Response:
        body = kind.model_validate_json(await request.body())
        return _json(await run_in_threadpool(answer, body))

    handler: Callable[[Request], Awaitable[Response]] = endpoint
    return Route(path, handler, methods=["POST"])


def _refusal(request: Request, error: Exception) -> Response:
    """503 tells the page to keep an edit, and to send it again."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return _json({"error": f"{'.'.join(map(str, first['loc']))}: {first['msg']}"}, 422)
    return _json({"error": str(error)}, 503 if isinstance(error, TransientError | OSError) else 400)


def _json(facts: dict[str, Any], status: int = 200) -> Response:
    # Not Starlette's own, which fails on a file name that is not valid UTF-8.
    return Response(json.dumps(facts), status, media_type="application/json")
