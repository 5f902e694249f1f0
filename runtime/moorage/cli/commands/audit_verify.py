"""`moorage audit verify`: of a whole log, of a receipt, or of a proof between checkpoints."""

import ast
import contextlib
from collections.abc import Iterator
from json import loads
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.flags import UNSET, ClusterFlags, Json, Log, Option
from moorage.cli.printing import plain, print_json, progress_bar
from moorage.cli.row_writers import one_line
from moorage_protocol.errors import Error, InvalidValue
from moorage_protocol.model.explanations import plural
from moorage_protocol.wire.messages import GetCheckpoint

if TYPE_CHECKING:
    from moorage.audit import Verification


_UNCHECKED = {
    "": ", and none is gone without an expiry or erasure",
    "files": "; the large ones were not checked: that needs their folder or bucket",
    "payloads": ": this copy has none, so it cannot show whether any is gone",
}


def _print_success(found: "Verification") -> None:
    print(f"ok: {found.events} events in {found.batches} batches form one chain")
    print(f"{found.decisions} decisions follow from the facts; {found.jobs} jobs finished")
    print(
        f"{found.placements} placements were covered by their workers, and over-committed nothing"
    )
    print(f"{found.payloads} payloads match their digests{_UNCHECKED[found.unchecked]}")
    if found.checkpoints:
        signed = plural(found.checkpoints, "log checkpoint")
        print(f"events 1 to {found.signed_through} are signed, in {signed}")
        print(*(f"key {plain(key)}" for key in found.keys), sep="\n")
    print(f"log {plain(found.log)} ends at {found.head}")
    if found.pinned_through:
        print(f"it extends your checkpoint: events 1 to {found.pinned_through} are as they were")
        print("A cut or a rewrite after those shows only against a later --checkpoint.")
    else:
        print("A cut end or a rewrite shows only against a --checkpoint that was kept elsewhere.")


@contextlib.contextmanager
def _failing(json: bool) -> Iterator[None]:
    try:
        yield
    except InvalidValue:
        raise
    except Error as error:
        if json:
            print_json({"ok": False, "problem": str(error)})
        else:
            print(f"FAILED {one_line(str(error))}")
        raise typer.Exit(1) from None


def _literal(text: str) -> object:
    for read in (ast.literal_eval, loads):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text.strip())
    raise InvalidValue(
        f"--value: {text!r} is neither a Python literal nor JSON. Text needs its quotes, as in "
        "--value '\"done\"'."
    )


def _verify_receipt(
    path: str, keys: list[str], files: list[str], value: str | None, json: bool
) -> None:
    from moorage.receipts.receipt import NO_VALUE, Receipt

    given = NO_VALUE if value is None else _literal(value)
    matches = (found := Receipt.load(path)).verify(keys, files=files, value=given)
    signed = found.checkpoint
    if json:
        fields = {"matches": matches, "checkpoint": signed, "job": found.job, "steps": found.steps}
        print_json({"ok": True, "problem": None} | fields)
        return
    steps = f", and {plural(len(found.steps), 'step')} that led to it" * bool(found.steps)
    print(f"ok: the key vouches for job {found.job.job}{steps}")
    print(f"It is among {plural(signed.jobs or 0, 'job')} of log {signed.log} by {signed.time}.")
    print(*(f"ok: {one_line(match)}" for match in matches), "", found, sep="\n")


def _verify_proof(path: str, checkpoints: list[str], keys: list[str], json: bool) -> None:
    from moorage.receipts import asking
    from moorage.store.signing.public_keys import read_key
    from moorage.store.signing.signed_heads import latest_in, read_text

    if len(checkpoints) != 1:
        raise InvalidValue("give --checkpoint once, with the one that the proof starts from")
    old, new = latest_in(checkpoints[0]), latest_in(path)
    for other in {old.key, new.key} - {*map(read_key, keys)}:
        raise Error(f"a checkpoint is signed with another key than yours: {other}")
    asking.check_consistency(read_text(Path(path).expanduser()), path, old, new)
    if json:
        print_json({"ok": True, "problem": None, "checkpoint": new})
    else:
        print(f"ok: log {new.log} has {new.jobs} jobs by {new.time}")
        print(f"It extends your checkpoint: the first {old.jobs} are as they were.")


def verify(
    checkpoint: Annotated[
        list[str] | None,
        Option("--checkpoint", metavar="FILE", help="The log must extend it. Repeatable."),
    ] = None,
    key: Annotated[
        list[str] | None,
        Option("--key", metavar="KEY", help="A trusted public key, or its file. Repeatable."),
    ] = None,
    receipt: Annotated[
        str | None, Option(metavar="FILE", help="Check this receipt, and no log.")
    ] = None,
    file: Annotated[
        list[str] | None,
        Option("--file", metavar="FILE", help="It must be a file or the output of that job."),
    ] = None,
    value: Annotated[
        str | None, Option(metavar="LITERAL", help="It must be that job's result, as in 0.93.")
    ] = None,
    proof: Annotated[
        str | None,
        Option(metavar="FILE", help="Check that this extends --checkpoint, with no log."),
    ] = None,
    cluster: ClusterFlags = UNSET,
    log: Log = None,
    json: Json = False,
) -> None:
    """Check the chain and its signatures, derive every decision again, and check each placement.

    With --receipt or --proof, check only that file.
    """
    if receipt is None and (file or value is not None):
        raise InvalidValue("--file and --value are checked against a receipt, so give --receipt")
    if receipt is not None or proof is not None:
        if log is not None or cluster.dir is not None or None not in (receipt, proof):
            raise InvalidValue("check one thing at a time: a log, a --receipt, or a --proof")
        if not key:
            raise InvalidValue(
                "give --key, since anyone can sign with a key of their own. On the cluster, "
                "`moorage audit checkpoint --public-key` prints it."
            )
        if receipt is not None and checkpoint:
            raise InvalidValue(
                "a receipt has its own checkpoint. `moorage audit consistency` ties that to yours."
            )
        with _failing(json):
            if receipt is not None:
                _verify_receipt(receipt, key, file or [], value, json)
            else:
                _verify_proof(proof or "", checkpoint or [], key, json)
        return
    from moorage.audit.checks.verification import verify_with

    texts = []
    if log is None and cluster.is_elsewhere:  # A copy of its log has none of its checkpoints.
        with cluster.client() as client:
            texts.append(("the coordinator's", client._connection.ask(GetCheckpoint()).checkpoint))
    path = cluster.log_path(log)
    with progress_bar("verifying") as progress:
        found = verify_with(texts, path, progress, checkpoint or (), key or ())
    if json:
        print_json(found)
    elif found.ok:
        _print_success(found)
    else:
        print(f"FAILED {plain(found.problem or '')}")
    raise typer.Exit(0 if found.ok else 1)
