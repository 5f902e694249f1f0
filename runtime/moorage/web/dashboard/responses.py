"""Turns a page's data, or its failure, into a response."""

import dataclasses
from collections.abc import Awaitable, Callable
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from moorage.errors import Forbidden, ResultExpired, Unfinished, Unreachable
from moorage.store.errors import Damage
from moorage.web.dashboard import job_page, pages, timeline
from moorage.web.dashboard.history import History
from moorage.web.dashboard.rendering import render
from moorage.web.dashboard.request import BadFilter, Context, Missing, PageRequest
from moorage.web.dashboard.usage_reports import UsageReports
from moorage.web.dashboard.verifier import Verifier
from moorage.web.status_cache import StatusCache
from moorage_protocol.errors import Error

Page = Callable[[PageRequest], Awaitable[Context | Response]]
_PAGES: dict[str, tuple[str, Page]] = {
    "/": ("overview", pages.overview),
    "/workers": ("workers", pages.workers),
    "/worker": ("worker", pages.worker),
    "/capabilities": ("capabilities", pages.capabilities),
    "/queue": ("queue", pages.queue),
    "/jobs": ("jobs", pages.jobs),
    "/job": ("job", job_page.page),
    "/output": ("", job_page.output),
    "/receipt": ("", job_page.receipt),
    "/utilisation": ("utilisation", pages.utilisation),
    "/models": ("models", pages.models),
    "/pools": ("pools", pages.pools),
    "/usage": ("usage", pages.usage),
    "/sessions": ("sessions", pages.sessions),
    "/tenants": ("tenants", pages.tenants),
    "/timeline": ("timeline", timeline.page),
    "/events": ("events", pages.events),
    "/event": ("event", pages.event),
    "/verification": ("verification", pages.verification),
}
_STATUSES = {Forbidden: 403, Missing: 404, Unfinished: 409, ResultExpired: 410, Unreachable: 503}


def _problem(error: Missing | Error) -> tuple[int, Context]:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
    return status, {"problem": str(error), "status": status, "down": status == 503}


def _comes_from_outside(request: Request) -> bool:
    """By the printed link or a bookmark, and not from one of these pages."""
    return request.headers.get("sec-fetch-site") in ("none", "cross-site")


def app(status_cache: StatusCache) -> Starlette:
    """Also starts the first verification."""
    verifier = Verifier(cluster := status_cache.cluster)
    verifier.start()
    shared = PageRequest(cluster, verifier, History(), status_cache, UsageReports(cluster))

    def serve(template: str, page: Page) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            if template == "overview" and verifier.has_failed and _comes_from_outside(request):
                return RedirectResponse("/verification", 303)
            asked = dataclasses.replace(shared, query=dict(request.query_params))
            name, status = template, 200
            try:
                await asked.begin()
                if isinstance(context := await page(asked), Response):
                    return context
            except BadFilter as error:
                status, context = 400, {"bad_filter": str(error)}
            except (Missing, Error) as error:
                is_unreadable = isinstance(error, Damage) and not asked.head.log
                if is_unreadable and template != "verification":
                    return RedirectResponse("/verification", 303)
                status, context = _problem(error)
                # The verdict on a log matters most when the log cannot be read.
                name = template if template == "verification" and status != 403 else "problem"
                status = 200 if is_unreadable else status
            return HTMLResponse(render(name, asked, request.url.path, context), status)

        return endpoint

    async def verify(request: Request) -> Response:
        if request.query_params.get("form") != verifier.form_token:
            return Response("This form is out of date. Load the page again.\n", 403)
        verifier.start()
        return RedirectResponse("/verification", 303)

    async def not_found(request: Request, _: Exception) -> Response:
        return await serve("problem", pages.unknown)(request)

    routes = [
        *(Route(path, serve(*page)) for path, page in _PAGES.items()),
        Route("/verification", verify, methods=["POST"]),
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
    ]
    return Starlette(routes=routes, exception_handlers={404: not_found})
