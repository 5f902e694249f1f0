"""From a call or a command line, and its options, to the message that submits it."""

import contextlib
import dataclasses
import functools
import inspect
import math
import operator
import pickle
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike, fsdecode, fsencode, getcwdb
from pathlib import Path
from types import CodeType
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.client.code import references
from moorage.client.code.references import ANY_MODULE, References
from moorage.client.code.snapshot import CodeSnapshot
from moorage.client.connection.gathering import Repetition, Template
from moorage.client.connection.io_thread import ClientConnection
from moorage.client.environments.declarations import Declarations, header_of
from moorage.client.environments.pinned import PinnedEnvironment
from moorage.client.jobs import launchers, pickling
from moorage.client.jobs.command_line import CommandLine
from moorage.client.jobs.options import Options
from moorage.client.jobs.process_specs import VERSION, Launches, PinnedCode
from moorage_protocol import codec, limits
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.chats import ANY_SEED, Ask, Opening
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.text import is_one_line, normal
from moorage_protocol.ids import key_digest, new_id
from moorage_protocol.model.environments import environment_key
from moorage_protocol.model.inference import Serving
from moorage_protocol.model.process_spec import INDEX, REUSABLE
from moorage_protocol.model.ranges import can_repeat
from moorage_protocol.model.size_checks import check_size
from moorage_protocol.model.work import (
    TRAITS,
    Kind,
    Member,
    Ref,
    SessionTerms,
    Work,
    array_tag,
    gang_of,
    resident_key,
)
from moorage_protocol.payloads.payload_store import Part, SharedParts
from moorage_protocol.record import digest_of
from moorage_protocol.wire.messages import JobKey, Submit

_AMOUNTS = ("memory", "cpus", "host_memory")
_NO_INPUT = Ref("0" * 64, 0)
_Outline = tuple[Kind, str, str, CodeSnapshot | None, str]
"""A job's kind, name, code digest, pinned code and session."""


@functools.lru_cache(maxsize=256)
def _static(needs: Needs, pinned: bool) -> tuple[Needs, str]:
    if pinned:  # Pickled bytecode runs only on the Python series that made it.
        needs = needs.replace(python="{},{}.{}".format(needs.python, *VERSION))
    check_size("the list of needs", needs, limits.NEEDS)
    return needs.static(), digest_of(needs.static())


@functools.lru_cache(maxsize=1024)
def _method(name: str) -> pickling.Pickled:
    code = pickling.code_digest(name.encode(errors="replace"))
    return pickling.Pickled(name, code, b"", codec.dumps(name)[0])


def _printable(name: str) -> str:
    return (normal(name) if is_one_line(name) else ascii(name))[:256]


def _in_order(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Sorted, unless the function can see their order."""
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        if all(each.kind is not each.VAR_KEYWORD for each in parameters):
            return dict(sorted(kwargs.items()))
    return kwargs


def _files_digest(snapshot: CodeSnapshot | None, names: References) -> bytes:
    return snapshot.digest_for(names) if snapshot else b""


class Packer:
    """Makes the submissions of one set of options."""

    def __init__(self, connection: ClientConnection, tenant: str, options: Options) -> None:
        self._files, self._user = connection.files, connection.user
        self._protocol = connection.protocol
        self._tenant, self._options, self._fingerprints = tenant, options, connection.fingerprints
        # A key that may not submit may store no code either, and must get the right refusal.
        may_store = not (key := connection.protocol.key) or key.role in ("client", "admin")
        pinning = options if may_store else dataclasses.replace(options, code=False)
        seal = functools.partial(connection.seal, tenant=tenant)
        self._launches = Launches(connection.projects, connection.id, pinning, seal)
        self._environments, self._has_environment = connection.environments, options.has_environment
        self._needs: dict[tuple[Kind, str | None], str] = {}
        self._defined: dict[str, Needs] = {}
        self._template: tuple[object, Template | None] = None, None
        """That of the latest call, and what it was made from."""

    def needs_of(self, work: Work) -> Needs:
        """Its static needs."""
        return self._defined[work.needs]

    def _needs_digest(self, kind: Kind, environment: PinnedEnvironment | None) -> str:
        if (key := (kind, environment and environment.digest)) not in self._needs:
            options, needs = self._options, self._options.needs
            has_other = options.python or environment or needs.kernel or options.own_code
            if environment:
                needs = replace(needs, environment=environment.versions)
            needs, digest = _static(needs, TRAITS[kind].is_pickled and not has_other)
            self._needs[key], self._defined[digest] = digest, needs
        return self._needs[key]

    def _environment(
        self, is_pickled: bool, script: Path | None = None
    ) -> PinnedEnvironment | None:
        """A script's header counts unless the job names an interpreter or a project."""
        options = self._options
        is_read = not (options.project or options.image) and (options.series or not options.python)
        if not (script and script.suffix == ".py" and is_read and header_of(script) is not None):
            script = None
        if not (script or options.has_environment):
            return None
        declared = Declarations(
            options.requirements, options.project, script, options.series, options.image
        )
        found = self._environments.get(declared, is_pickled, self._tenant, options.env)
        found.store(self._files)
        return found

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        label: tuple[str, str] | None = None,
        kind: Kind = "function",
        pinned: PinnedCode | None = None,
        item: str = "",
    ) -> Submit | Repetition:
        """`label` is the name and code digest, if they are not the function's own.

        The jobs of a `map` share what was `pinned` for it, and under a key each is an `item`.
        """
        options = self._options
        if not callable(function):
            raise InvalidValue(f"{function!r} is not a function. For a command, use client.run().")
        if options.restart:
            raise InvalidValue("restart is for commands: use client.run()")
        pointers: list[str | Ref] = []
        seen: list[CodeType | str] = []
        name, code, reusable, pickled, names, by_value = pickling.pickled(function, pointers)
        arguments = codec.dump_arguments(args, kwargs, pointers, seen)
        if seen:
            names = names | references.in_pickle(seen)
            if by_value and pickling.has_code(seen):  # They share their globals, as in a script.
                reusable, pickled = REUSABLE, pickle.dumps(operator.call)
                arguments = codec.dumps(((function, *args), kwargs), pointers)
        if label:
            name, code = label
        pinned = pinned or self._launches.pin(names)
        environment = self._environment(is_pickled=True) if self._has_environment else None
        launch = self._launches.of_function(pinned, names, code, environment and environment.ref)
        shared, job = (launch, reusable, pickled), (kind, name, code, pinned.snapshot, "")
        if not (pointers or environment) and (repetition := self._repeat(job, shared, arguments)):
            return repetition
        submit = self._submit(job, [*shared, *arguments], pointers, environment)
        if not options.key:
            return submit
        work = function, _files_digest(pinned.snapshot, names), options.cwd, options.env
        return self._keyed(
            submit, (*work, () if item else (args, _in_order(function, kwargs))), item
        )

    def pin(self, function: Callable[..., Any], arguments: object) -> PinnedCode:
        """The code for all the jobs of a `map`. `arguments` are those of its first job."""
        seen: list[CodeType | str] = []
        codec.dumps((function, arguments), [], seen=seen)
        return self._launches.pin(references.in_pickle(seen))

    def _keyed(self, submit: Submit, content: object, item: str = "") -> Submit:
        """With its key, if it has one. `content` is all that makes it the work that it is."""
        if not (key := self._options.key):
            return submit
        work = submit.work
        if any(declared := (self._options.outputs, self._options.inputs, work.environment)):
            content = content, declared
        fingerprint = self._fingerprints.of(work.kind, work.service, self._options.python, content)
        if item:  # All of its work is part of its key, so it cannot conflict.
            key = f"{key}\0{fingerprint}\0{item}"
        elif work.session:
            key = f"{work.session}/{key}"
        return replace(submit, key=JobKey(key_digest(self._tenant, key), fingerprint, bool(item)))

    def own(
        self,
        function: Callable[..., Any],
        *args: Any,
        label: tuple[str, str] | None = None,
        session: str = "",
    ) -> Submit:
        """A call of one of Moorage's functions, which any Python's runner has."""
        self._refuse(
            ("cwd", "python", "requirements", "project", "image", "code", "restart"), "a kernel"
        )
        launch = b"" if session else self._launches.of_kernel()
        parts = [launch, REUSABLE, pickle.dumps(function), *codec.dumps((args, {}))]
        name, code = label or pickling.describe(function)
        submit = self._submit(("call" if session else "function", name, code, None, session), parts)
        return self._keyed(submit, (function, args, self._options.env))

    def _refuse(self, options: tuple[str, ...], what: str) -> None:
        for option in options:
            if getattr(self._options, option):
                raise InvalidValue(f"{option} is not an option of {what}")

    def step(
        self,
        session: str,
        method: str | Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Submit | Repetition:
        pointers: list[str | Ref] = []
        if isinstance(method, str):
            name, code, reusable, pickled, _, _ = _method(method)
        elif callable(method):
            name, code, reusable, pickled, _, _ = pickling.pickled(method, pointers)
        else:
            raise InvalidValue(f"{method!r} is neither a method's name nor a function")
        shared, arguments = (b"", reusable, pickled), codec.dump_arguments(args, kwargs, pointers)
        job: _Outline = "call", name, code, None, session
        if not pointers and (repetition := self._repeat(job, shared, arguments)):
            return repetition
        submit = self._submit(job, [*shared, *arguments], pointers)
        return self._keyed(submit, (method, args, kwargs))

    def command(self, command: Sequence[str | PathLike[str]]) -> Submit:
        return next(self.commands(command, [None]))

    def commands(
        self, command: Sequence[str | PathLike[str]], members: Iterable[Member | None]
    ) -> Iterator[Submit]:
        """One for each place in an array. All have the code as it is now."""
        line, needs = CommandLine.read(command), self._options.needs
        if any(word.isidentifier() and word != "timeout" for word in self._options.retry_on):
            raise InvalidValue("retry_on: a command has exit statuses, and no exceptions")
        gang, line = launchers.gang_for(line, needs, self._options.cwd or getcwdb())
        name, launch, snapshot, names, script = self._launches.of_command(line)
        members = [*members]
        if len(members) > 1 and (shared := [path for path in launch.outputs if INDEX not in path]):
            if not (launch.snapshot_path or (members[0] and members[0].throttle == 1)):
                raise InvalidValue(
                    f"outputs: all jobs of the array would write {fsdecode(shared[0])} at once. "
                    "Name a path for each, as in runs/{index}, or give each a copy of the project "
                    "to work in, with code or project (--code .)."
                )
            launch = replace(launch, in_copy=bool(launch.snapshot_path))
        if environment := self._environment(is_pickled=False, script=script):
            launch = replace(launch, environment=environment.ref, venv=b"")
        code, parts = pickling.code_digest(fsencode(name)), [self._launches.encode(launch)]
        content: object = None
        if self._options.key:
            if not (snapshot and snapshot.reached_from(line.python_entry)):
                names |= {ANY_MODULE}  # As with `make` or `pytest`, any file may run.
            content = line.argv, _files_digest(snapshot, names), launch.cwd, launch.env
        for member in members:
            submit = self._submit(("command", name, code, snapshot, ""), parts, (), environment)
            work = replace(submit.work, has_env=bool(launch.env), gang=gang, member=member)
            if member:
                work = replace(work, tags=(*work.tags, array_tag(member.array)))
            yield self._keyed(
                replace(submit, work=work), content, f"{member.index}" if member else ""
            )

    def text(self, given: Opening | Ask, model: str, serving: Serving | None, chat: str) -> Submit:
        """A chat, a turn of `chat`, or a turn on its own."""
        options = self._options
        own = "cwd", "env", "secrets", "python", "code", "fresh", "resident", "restart"
        self._refuse((*own, "requirements", "project", "image"), "a chat")
        kind: Kind = "chat" if isinstance(given, Opening) else "turn"
        code, wanted = pickling.code_digest(model.encode()), given
        if isinstance(given, Ask) and given.sampling.seed == ANY_SEED:
            # With its seed chosen here, a turn that is retried makes the same draws.
            drawn = replace(given.sampling, seed=secrets.randbits(53), is_seed_drawn=True)
            given = replace(given, sampling=drawn)
        parts = [msgspec.msgpack.encode(given)]
        submit = self._submit((kind, model[-256:], code, None, chat), parts)
        amounts = {amount: getattr(options.needs, amount) for amount in _AMOUNTS}
        work = replace(
            submit.work,
            serving=serving and replace(serving, **amounts),
            resident=resident_key(model) if serving else "",
            **dict.fromkeys(_AMOUNTS, 0),
        )
        return self._keyed(Submit(work, submit.data), (wanted, serving))

    def _repeat(
        self, job: _Outline, shared: tuple[Part, ...], arguments: list[Part]
    ) -> Repetition | None:
        """None unless such a job may be one of a range."""
        if self._options.key:
            return None
        _, _, _, snapshot, _ = job
        if snapshot:
            snapshot.store(self._files, self._protocol.code_losses)
        source, template = self._template
        if source != (job, shared, len(arguments)):
            needs = self.needs_of(work := self._work(job, ()))
            is_small = sum(map(len, shared)) < limits.INLINE_PAYLOAD
            template = None
            if is_small and can_repeat(work) and not needs.kernel:
                template = Template(work, needs, SharedParts(shared, len(arguments)))
            self._template = (job, shared if is_small else (), len(arguments)), template
        own = template and template.parts.rest(arguments)
        return Repetition(template, own) if template and own else None

    def _submit(
        self,
        job: _Outline,
        parts: Sequence[Part],
        pointers: Sequence[str | Ref] = (),
        environment: PinnedEnvironment | None = None,
    ) -> Submit:
        _, _, _, snapshot, _ = job
        if snapshot:
            snapshot.store(self._files, self._protocol.code_losses)
        work = self._work(job, pointers)
        if environment:
            work = replace(
                work,
                needs=self._needs_digest(work.kind, environment),
                uses=(*work.uses, environment.ref),
                resident=work.resident or environment_key(environment.digest),
                environment=environment.digest,
            )
        ref, data = self._files.store(parts)
        return Submit(replace(work, id=new_id(), input=ref), data)

    def _work(self, job: _Outline, pointers: Sequence[str | Ref]) -> Work:
        """Without its id and its input."""
        options, (kind, name, code, snapshot, session) = self._options, job
        after, gang = options.after, gang_of(options.needs) if options.needs.gpus else None
        if (gang or options.preemptible) and not TRAITS[kind].can_gang:
            hint = (
                ". A model that needs several GPUs is split by itself." * TRAITS[kind].is_inference
            )
            raise InvalidValue(
                f"gpus and preemptible are for functions and commands, not a {kind}{hint}"
            )
        if options.health and not options.restart:
            raise InvalidValue('health is for a service: give restart="always" (--restart always)')
        if gang and (options.restart or options.needs.kernel):
            raise InvalidValue("gpus: neither a service nor a kernel can be a gang")
        if not TRAITS[kind].can_gang:
            self._refuse(("retry_on", "hold", "start_at", "outputs", "inputs"), f"a {kind}")
        uses: tuple[Ref, ...] = ()
        givers = tuple(dict.fromkeys(job for _, job in options.inputs))
        strict = {*after, *pointers}
        lenient = [job for job in dict.fromkeys(options.after_any) if job not in strict]
        unread: list[str | Ref] = []
        if pointers or after or lenient or givers:
            waited = dict.fromkeys((*lenient, *after, *givers))
            unread += (job for job in waited if job not in pointers)
            after, uses = self._inputs([*unread, *pointers])
        retries = TRAITS["function" if options.retry_on else kind].retries
        return Work(
            "",
            self._tenant,
            self._user,
            options.name or _printable(name),
            code,
            _NO_INPUT,
            self._needs_digest(kind, None),
            options.needs.memory,
            options.needs.cpus,
            options.needs.host_memory,
            kind,
            retries if options.retries is None else options.retries,
            0 if kind == "chat" else math.ceil(options.timeout * 1000),
            options.priority,
            options.wait,
            options.tags,
            after,
            uses,
            snapshot.ref if snapshot else None,
            options.resident,
            options.restart,
            self._terms() if TRAITS[kind].has_state else None,
            session,
            None,
            gang,
            options.preemptible,
            len(unread),
            detached=options.detached,
            secrets=() if session else options.secrets,
            has_env=bool(options.env) and not session,
            any_outcome=len(lenient),
            retry_on=options.retry_on,
            grace_ms=math.ceil(options.grace * 1000),
            hold=options.hold,
            start_ms=options.start_at,
            has_outputs=bool(options.outputs),
            takes_files=givers,
            starts_once=options.preemptible and options.retries == 0,
            health=options.health,
        )

    def _terms(self) -> SessionTerms:
        options = self._options
        times = (math.ceil(t * 1000) for t in (options.checkpoint_after, options.idle_timeout))
        return SessionTerms(options.recovery, options.checkpoint_every, *times)

    def _inputs(self, pointers: list[str | Ref]) -> tuple[tuple[str, ...], tuple[Ref, ...]]:
        targets = dict.fromkeys(pointers)
        after = tuple(target for target in targets if isinstance(target, str))
        uses = tuple(target for target in targets if isinstance(target, Ref))
        if max(len(after), len(uses)) > limits.INPUTS:
            raise InvalidValue(f"a job takes at most {limits.INPUTS} jobs or objects as inputs")
        for ref in uses:
            if not self._files.touch(ref):
                raise InvalidValue(
                    f"the object {ref.digest[:12]} has expired, or is in another cluster. "
                    "Store it again with client.put()."
                )
        return after, uses
