"""A receipt in words."""

import contextlib
import os
import shlex
from collections.abc import Iterator

import msgspec

from moorage.receipts import values
from moorage.receipts.layout import ProvenJob, ReceiptFile
from moorage.receipts.leaves import Environment
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import PayloadError
from moorage_protocol.format.dates import utc
from moorage_protocol.format.text import is_one_line
from moorage_protocol.format.units import show_seconds
from moorage_protocol.model.explanations import RULES, model_text, plural
from moorage_protocol.model.process_spec import decode_launch
from moorage_protocol.payloads.payload_store import first_part, split

_MOST_FILES = 20


def environment_text(found: Environment) -> str:
    if found.source == "image":
        return f"the image {found.image}"
    whose = "built for it" if found.source == "built" else "the worker's"
    packages = f"{plural(found.packages.count, 'package')} ({found.packages.sha256[:12]})"
    return f"{whose}: Python {found.python}, {packages}"


def _needs_text(given: dict[str, object]) -> str:
    with contextlib.suppress(msgspec.ValidationError):  # A kernel is there only as a digest.
        return str(msgspec.convert(given, Needs))
    return ", ".join(f"{need}={value}" for need, value in given.items())


def _what_ran(job: ProvenJob) -> Iterator[tuple[str, str]]:
    leaf, shown = job.leaf, job.shown
    index = "" if leaf.array_index is None else f", number {leaf.array_index} of an array"
    yield "job", f"{leaf.job} ({leaf.name}), a {leaf.kind}{index}"
    yield "submitted", f"{utc(leaf.submitted)} by {leaf.user} of {leaf.tenant}"
    with contextlib.suppress(PayloadError, ValueError):
        if shown.input:
            launch = decode_launch(first_part(shown.input))
            yield "command", shlex.join(map(os.fsdecode, launch.argv_as_typed))
    yield "code", leaf.code + (leaf.snapshot and f", with the pinned files {leaf.snapshot}")
    if leaf.environment:
        yield "environment", environment_text(leaf.environment)
    if model := leaf.model:
        yield "model", f"{model.name} ({model.revision or model.fingerprint})"
    yield "input", leaf.input
    yield from (("object", digest) for digest in leaf.objects)
    if leaf.secrets:
        yield "secrets", ", ".join(leaf.secrets)
    if leaf.after.count:
        yield "after", ", ".join(shown.after or [plural(leaf.after.count, "job")])
    yield "needs", _needs_text(leaf.needs)


def _what_came(job: ProvenJob) -> Iterator[tuple[str, str]]:
    leaf, shown = job.leaf, job.shown
    if (device := leaf.device) and (placed := leaf.placement):
        details = placed.gpu, device.driver and f"driver {device.driver}", f"on {placed.host}"
        model = model_text(device.model, device.simulated)
        yield "device", ", ".join([model, *filter(None, details), f"isolation {device.isolation}"])
        where = f"attempt {placed.attempt} on {', '.join(placed.workers)}"
        yield "decision", f"{where}: {RULES.get(placed.rule, placed.rule)}"
    how = [leaf.ending] * (leaf.ending not in ("", leaf.state))
    how += [f"status {leaf.exit_code}"] * bool(leaf.exit_code)
    how += [f"after {show_seconds(leaf.micros / 1e6)}"] * bool(leaf.micros)
    yield "outcome", ", ".join([leaf.state, *how, f"{utc(leaf.finished)} (event {leaf.event})"])
    if leaf.result:
        text = leaf.result
        with contextlib.suppress(PayloadError, RecursionError):
            text = values.show(values.load(split(shown.result))) if shown.result else text
        yield "result" if leaf.state == "succeeded" else "error", text
    if shown.output:
        yield from ((name, f"sha256 {digest}") for name, digest in shown.output.sha256)
    elif leaf.output:
        yield "output", f"not shown ({leaf.output})"
    files = [pair for listing in shown.files or () for pair in listing.sha256]
    yield from (("file", f"{name}, sha256 {digest}") for name, digest in files[:_MOST_FILES])
    if len(files) > _MOST_FILES:
        yield "files", f"and {len(files) - _MOST_FILES:,} more"
    elif not files:
        yield from (("files", f"not shown ({digest})") for digest in leaf.files)


def lines_of(content: ReceiptFile) -> Iterator[str]:
    for number, job in enumerate(content.jobs):
        yield from [""] * bool(number)
        for name, text in (*_what_ran(job), *_what_came(job)):
            # A name must not pass for a line of its own.
            yield f"{name:13}{text if is_one_line(text) else ascii(text)[1:-1]}"
