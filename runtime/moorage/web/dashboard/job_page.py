"""A job's page, and the two files that it offers: the whole output, and the receipt."""

import os
import re
import shlex
from collections.abc import Sequence
from urllib.parse import quote

import trio
from msgspec.structs import replace
from starlette.responses import Response, StreamingResponse

from moorage.client.jobs.output import OutputReader, decoded, pieces_of
from moorage.receipts import asking
from moorage.web.dashboard import plots
from moorage.web.dashboard.request import Context, PageRequest
from moorage_protocol.model import views as v
from moorage_protocol.wire import messages as m

_LINES = 500
_STYLE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def screen_lines(chunks: Sequence[v.Chunk]) -> list[str]:
    """Without colours, and with only the last state of a line that was redrawn."""
    shifted = (replace(chunk, offset=chunk.offset - chunks[0].offset) for chunk in chunks)
    text = _STYLE.sub("", "".join(text for _, text in decoded(pieces_of(shifted))))
    lines = text.removesuffix("\n").split("\n") if text else []
    return [line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in lines]


async def _detail(request: PageRequest) -> v.JobDetail:
    missing = f"There is no job {request.text('id')}. This page needs the whole id."
    return await request.find(m.SurveyJob(request.text("id")), v.JobDetail, missing)


async def page(request: PageRequest) -> Context:
    found, contents = await _detail(request), v.JobContents()
    if not request.head.is_auditor:
        contents = await request.find(m.SurveyContents(found.work.id), v.JobContents)
    if found.explanation.job and found.explanation.job.state == "failed" and not contents.gone:
        # Only this has the error's text, and for a finished job it searches nothing.
        full = (await request.cluster.ask(m.GetExplanation(found.work.id))).explanation
        found = replace(found, explanation=full or found.explanation)
    lines, first = screen_lines(contents.output), next(iter(contents.output), None)
    return {
        "found": found,
        "contents": contents,
        "command": shlex.join(map(os.fsdecode, contents.argv)),
        "lines": lines[-_LINES:],
        "is_cut": len(lines) > _LINES or bool(first and first.offset),
        "printed_by": first and first.ticket,
        "plots": [*plots.plots(found.readings)],
        "extent": plots.extent(found.readings),
    }


def _attachment(name: str) -> dict[str, str]:
    return {"content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}


async def output(request: PageRequest) -> Response:
    job = (await _detail(request)).work.id
    await request.cluster.ask(m.GetOutput(job, 1 << 52))  # A refusal must come before the headers.
    reader = OutputReader(request.ask_from_thread, job)
    body = (data for _, data in reader)
    return StreamingResponse(body, media_type="text/plain", headers=_attachment(f"{job}.log"))


async def receipt(request: PageRequest) -> Response:
    job = (await _detail(request)).work.id
    made = await trio.to_thread.run_sync(asking.receipt, request.ask_from_thread, job, False)
    headers = _attachment(f"{job}.receipt.json")
    return Response(made.to_json(), media_type="application/json", headers=headers)
