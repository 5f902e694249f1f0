"""`moorage secrets`. A value is never an argument, which other users and the history would see."""

import getpass
import sys
from typing import Annotated

import typer

from moorage.cli.flags import UNSET, ClusterFlags, Json, Option, note_if_misspelt
from moorage.cli.printing import print_json, print_table
from moorage.settings import read_secret_name
from moorage_protocol import limits
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.text_files import decode_text

Name = Annotated[str, typer.Argument(help="The variable that jobs get it as.")]
Tenant = Annotated[str | None, Option(help="Whose it is.")]


def _value(name: str) -> str:
    if sys.stdin.isatty():
        return getpass.getpass(f"{name}: ").strip()
    try:  # Editors, `echo` and pasting put spaces and line breaks around a value.
        return decode_text(sys.stdin.buffer.read(8 * limits.SECRET)).strip()
    except UnicodeDecodeError:
        raise InvalidValue(f"the value of {name} is not UTF-8. Save it as that.") from None


def set_secret(
    name: Name, tenant: Tenant = None, cluster: ClusterFlags = UNSET, json: Json = False
) -> None:
    """Store a secret, or replace it. Its value is asked for, or read from standard input."""
    name = read_secret_name(name)
    with cluster.client(tenant) as client:
        note_if_misspelt(client, client.tenant)
        found = client.secrets.set(name, _value(name))
    print_json(found) if json else print(f"{name} is set for the tenant {client.tenant}")


def list_secrets(tenant: Tenant = None, cluster: ClusterFlags = UNSET, json: Json = False) -> None:
    """List the names of the secrets."""
    with cluster.client(tenant) as client:
        found = client.secrets.list()
    if not (found or json):
        print(f"the tenant {client.tenant} has no secret")
        return
    print_json(found) if json else print_table(found)


def delete(
    name: Name, tenant: Tenant = None, cluster: ClusterFlags = UNSET, json: Json = False
) -> None:
    """Delete a secret."""
    with cluster.client(tenant) as client:
        found = client.secrets.delete(name)
    print_json(found) if json else print(f"{name.strip()} is deleted")
