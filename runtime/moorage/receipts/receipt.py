"""Reading a receipt, and checking it and what is held against it."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import msgspec

from moorage.errors import InvalidReceipt
from moorage.receipts import leaves, merkle
from moorage.receipts.layout import ProvenJob, ReceiptFile, salt_statement
from moorage.receipts.leaves import Leaf, Names
from moorage.store.errors import LogError
from moorage.store.signing import signed_heads
from moorage.store.signing.public_keys import read_key
from moorage.store.signing.signed_heads import Checkpoint
from moorage.store.signing.signing_key import is_signed
from moorage_protocol.errors import Error
from moorage_protocol.limits import RECEIPT
from moorage_protocol.model.size_checks import excess
from moorage_protocol.payloads.payload_store import PayloadFiles, split

StrPath = str | os.PathLike[str]
NO_VALUE: Any = object()
_WHY_NOT_SHOWN = "it had been erased or had expired, or the receipt's maker could not read it"


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Or a reader could be shown another value than the one that is checked."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a field is given twice")
    return fields


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _shared_end(one: Path, other: Path) -> int:
    alike = map(str.__eq__, reversed(one.parts), reversed(other.parts))
    return sum(itertools.takewhile(bool, alike))


def _wrongly_shown(job: ProvenJob, key: str) -> Iterable[str]:
    leaf, shown, salt = job.leaf, job.shown, job.shown.result_salt
    packages = leaf.environment and leaf.environment.packages
    agreement = {
        "packages": shown.packages is None or Names.of(shown.packages) == packages,
        "earlier steps": shown.after is None or Names.of(shown.after) == leaf.after,
        "input": shown.input is None or _sha256(shown.input) == leaf.input,
        "result": shown.result is None or _sha256(shown.result) == leaf.result,
        "salt": not salt or is_signed(salt_statement(leaf.result, salt.salt), salt.signature, key),
        "output": shown.output is None or shown.output.digest == leaf.output,
        "files": shown.files is None or tuple(each.digest for each in shown.files) == leaf.files,
    }
    return (part for part, agrees in agreement.items() if not agrees)


class Receipt:
    """Shows what one job ran, where, and with what outcome. Believe it only after `verify`."""

    def __init__(self, content: ReceiptFile) -> None:
        self.content = content

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read what `save` or `moorage audit receipt` wrote."""
        try:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(RECEIPT + 1)
            if len(data) > RECEIPT:
                raise ValueError(excess("it", len(data), RECEIPT))
            fields = json.loads(data, object_pairs_hook=_each_once)
            content = msgspec.convert(fields, ReceiptFile)
            if json.loads(msgspec.json.encode(content)) != fields:
                raise ValueError("a field is not written as Moorage writes it")
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, OverflowError, RecursionError) as error:
            raise InvalidReceipt(f"{path} is not a receipt of this release: {error}") from None
        return cls(content)

    def to_json(self) -> bytes:
        """With a line for each of a job's fields."""
        encode = msgspec.json.encode

        def lines(value: object, depth: int) -> bytes:
            if not (depth and value and isinstance(value, dict | list | tuple)):
                return encode(value)
            if not isinstance(value, dict):
                return b"[\n%s\n]" % b",\n".join(lines(each, depth - 1) for each in value)
            fields = (b"%s: %s" % (encode(k), lines(v, depth - 1)) for k, v in value.items())
            return b"{\n%s\n}" % b",\n".join(fields)

        return lines(msgspec.to_builtins(self.content), 4) + b"\n"

    def save(self, path: StrPath) -> None:
        """Write it to a file, as JSON."""
        Path(path).expanduser().write_bytes(self.to_json())

    @property
    def job(self) -> Leaf:
        """Its job's fields, such as `user`, `device` and `state`."""
        return self.content.jobs[0].leaf

    @property
    def steps(self) -> list[Leaf]:
        """The same for each job that led to it, if the receipt has those."""
        return [step.leaf for step in self.content.jobs[1:]]

    @property
    def checkpoint(self) -> Checkpoint:
        """The signed head that it rests on."""
        text = "".join(f"{line}\n" for line in self.content.checkpoint)
        try:
            signed = signed_heads.parse(text, "the receipt's checkpoint")[0]
        except LogError as error:
            raise InvalidReceipt(str(error)) from None
        if signed.text().splitlines() != [*self.content.checkpoint] or not signed.is_genuine():
            raise InvalidReceipt("the receipt's checkpoint does not match its signature")
        return signed

    def verify(
        self,
        key: StrPath | Iterable[StrPath],
        *,
        files: Iterable[StrPath] = (),
        value: object = NO_VALUE,
    ) -> list[str]:
        """Raise `InvalidReceipt` unless the cluster with this public key vouches for all of it.

        Each of `files` must be a file, the stdout or the stderr of the job or one of its steps, and
        `value` must be the job's result. Returns a sentence on each, saying what it is.
        """
        keys = {*map(read_key, [key] if isinstance(key, str | os.PathLike) else key)}
        if (signed := self.checkpoint).key not in keys:
            raise InvalidReceipt(f"it is signed with another key than yours: {signed.key}")
        named = {self.job.job}
        for job in self.content.jobs:
            leaf, proof = job.leaf, [*map(bytes.fromhex, job.proof)]
            size, root = signed.tree or (0, b"")
            if not merkle.is_included(leaves.hash_of(leaf), job.index, size, proof, root):
                raise InvalidReceipt(f"what it says of job {leaf.job} is not what was signed")
            for part in _wrongly_shown(job, signed.key):
                raise InvalidReceipt(f"it shows other {part} than job {leaf.job} had")
            if leaf.job not in named:
                raise InvalidReceipt(f"job {leaf.job} is not a step that led to {self.job.job}")
            named.update(job.shown.after or ())
        paths = [files] if isinstance(files, str | os.PathLike) else files
        found = [self._check_file(Path(path).expanduser()) for path in paths]
        return found if value is NO_VALUE else [*found, self._check_value(value)]

    def _check_file(self, path: Path) -> str:
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        listed = [
            (name, sha256, f"the {kind}{name} of job {job.leaf.job}")
            for job in self.content.jobs
            for kind, listings in (("file ", job.shown.files or ()), ("", [job.shown.output]))
            for listing in filter(None, listings)
            for name, sha256 in listing.sha256
        ]
        if not listed:
            had_any = self.job.files or self.job.output
            why = _WHY_NOT_SHOWN if had_any else "the log records none for the job"
            raise InvalidReceipt(f"it shows no files or output to check {path} against: {why}")
        # It must be the one whose path ends most like its own, or swapped files would pass.
        ends = {name: _shared_end(Path(name), path.absolute()) for name, _, _ in listed}
        longest = max(ends.values())
        alike = [each for each in listed if 0 < ends[each[0]] == longest]
        for _, sha256, what in alike or listed:
            if sha256 == digest and (alike or digest != _sha256(b"")):
                return f"{path} is {what}"
        if alike:
            raise InvalidReceipt(f"{path} differs from {alike[0][2]}")
        raise InvalidReceipt(
            f"{path} is none of job {self.job.job}'s files, nor what it printed. "
            "Its stdout and stderr are checked apart, as in `moorage logs ID >out 2>err`."
        )

    def _check_value(self, value: object) -> str:
        from moorage.receipts import values
        from moorage_protocol import codec

        leaf, shown = self.job, self.content.jobs[0].shown
        what = f"the result of job {leaf.job}"
        if leaf.state != "succeeded" or not leaf.result:
            raise InvalidReceipt(
                f"job {leaf.job} returned no value: it is a {leaf.state} {leaf.kind}"
            )
        if shown.result is not None:
            recorded = values.load(split(shown.result))
            if problem := values.difference(recorded, values.load(codec.dumps(value)), True):
                raise InvalidReceipt(f"{what} differs from the value: {problem}")
        elif not shown.result_salt:
            raise InvalidReceipt(f"it does not show {what}: {_WHY_NOT_SHOWN}")
        elif (
            PayloadFiles.ref_of(codec.dumps(value), bytes.fromhex(shown.result_salt.salt)).digest
            != leaf.result
        ):
            raise InvalidReceipt(
                f"{what} is large, and the value does not pickle to the same bytes"
            )
        return f"the value is {what}"

    def __str__(self) -> str:
        from moorage.receipts.text import lines_of

        return "\n".join(lines_of(self.content))

    def __repr__(self) -> str:
        return f"<Receipt of job {self.job.job}>"
