"""`moorage backup` and `moorage restore`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from moorage import settings
from moorage.cli.atomic_file import new_file
from moorage.cli.commands.daemons import Shared, Store
from moorage.cli.flags import Config, Dir, Force, Json, Option
from moorage.cli.printing import print_json
from moorage_protocol.errors import Error
from moorage_protocol.host import private_paths


def _key_beside(backup: Path) -> Path:
    return backup.with_name(f"{backup.name}.key")


def _secrets_key(path: Path) -> bytes:
    from moorage.coordinator.secret_files import read_secret

    try:
        return read_secret(path.expanduser()).hex().encode() + b"\n"
    except Error as error:
        raise Error(
            f"the backup has encrypted secrets or variables, and {error} Name the key with "
            "--secrets-key, or give them up with --without-secrets."
        ) from None


def backup(
    out: Annotated[Path, Option("--out", metavar="FILE", help="It holds the private keys too.")],
    force: Force = False,
    dir: Dir = None,
    store: Annotated[str | None, Option(metavar="URL", help="The log's database.")] = None,
    json: Json = False,
    config: Config = None,
) -> None:
    """Copy the log, its payloads, salts and keys to one file, also while a coordinator runs."""
    from moorage.store.copies.taking import damaged_files, take
    from moorage.store.postgres.urls import remember
    from moorage.store.reading.scans import check_apart
    from moorage.store.reading.source import open_source

    chosen, out = settings.load(config, dir=dir, store=store), out.expanduser()
    url = chosen.store and remember(chosen.store)
    by_url = url and (store or not chosen.home.has_log) and not dir
    with open_source(url if by_url else chosen.dir) as source:
        if store and source.url != url:
            raise Error(f"the log of {chosen.home.path} is not in {url}. Give only one of the two.")
        check_apart(source, out)
        with new_file(out, force) as draft:
            found = take(source, draft)
            if found.needs_secrets_key and source.home:
                with new_file(_key_beside(out), force) as key:
                    key.write_bytes(source.home.secrets_key.read_bytes())
    private_paths.add(out)
    if found.needs_secrets_key:
        private_paths.add(_key_beside(out))
        note = f"The key to its secrets and variables is in {_key_beside(out)}. Store it apart."
        print(note, file=sys.stderr)
    if found.missing_files:
        print(f"{found.missing_files} payload files were missing already.", file=sys.stderr)
    if chosen.signing_key:
        print(f"The signing key stays in {chosen.signing_key}; keep a copy.", file=sys.stderr)
    if json:
        print_json(found)
    else:
        print(f"Wrote {found.events:,} events and {found.files:,} payload files to {out}.")
    if damaged := damaged_files(out):
        raise Error(
            f"{len(damaged)} of the payload files were damaged already, such as {damaged[0]}. "
            "`moorage audit verify` names a job that holds one. Only `moorage restore "
            "--unverified` takes this backup."
        )


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `moorage backup` wrote.")],
    dir: Dir = None,
    store: Store = None,
    shared: Shared = None,
    unverified: Annotated[
        bool, Option("--unverified", help="Do not verify the backup first.")
    ] = False,
    secrets_key: Annotated[
        Path | None, Option(metavar="FILE", help="Default: the backup's name with .key.")
    ] = None,
    without_secrets: Annotated[
        bool, Option("--without-secrets", help="Jobs with secrets or variables will not start.")
    ] = False,
    json: Json = False,
    config: Config = None,
) -> None:
    """Make a new log from a backup, in a state directory or a database."""
    from moorage.audit import verify
    from moorage.store.copies import restoring
    from moorage.store.reading.source import open_source

    chosen = settings.load(config, dir=dir, store=store, shared=shared)
    with open_source(file) as source:
        found = restoring.contents(source)
        needs_key = found.needs_secrets_key and not without_secrets
        key = _secrets_key(secrets_key or _key_beside(file)) if needs_key else b""
        if not unverified and (problem := (verdict := verify(file)).problem):
            if verdict.cause != "gone":
                raise Error(
                    f"{file} does not verify: {problem}. --unverified restores it as it is."
                )
            print(f"In the backup, {problem}", file=sys.stderr)
        shared = chosen.shared and os.path.abspath(chosen.shared)
        restoring.restore(source, chosen.home, chosen.store, shared, key)
    if json:
        print_json(found)
    else:
        print(
            f"Restored {found.events:,} events and {found.files:,} payload files for "
            f"{chosen.home.path}. Start the coordinator, check `moorage keys list`, run "
            "`moorage keys confirm`, and then start workers and clients anew."
        )
