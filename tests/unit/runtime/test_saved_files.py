"""Each kind of file that users write, as editors and shells on other systems save it."""

import io
import sys

import pytest

from moorage import settings
from moorage.audit.reports.prices import read_prices
from moorage.cli.commands.secrets import _value
from moorage.client.code import gitignore
from moorage.client.environments import declarations
from moorage.coordinator.secret_files import read_secret
from moorage.store.signing.signing_key import SigningKey
from moorage_protocol.errors import InvalidValue
from moorage_protocol.transport.key_file import KeyFile, read_key_file
from moorage_workers.inference.models.json_files import read_json

WAYS = {
    "linux": ("utf-8", "\n"),
    "notepad": ("utf-8-sig", "\r\n"),
    "powershell": ("utf-16", "\r\n"),
    "old mac": ("utf-8", "\r"),
}


@pytest.fixture(params=WAYS)
def save(request, tmp_path):
    encoding, newline = WAYS[request.param]

    def save(text, name="file"):
        (tmp_path / name).write_text(text, encoding, newline=newline)
        return tmp_path / name

    return save


def test_settings_with_a_pool(save):
    pool = '[pools.a]\nprovider = "commands"\nmax = 2\nstart = ["up"]\nstop = ["down"]\n'
    found = settings.load(save(f'lease = "2m"\nlabels = {{ zone = "Zürich" }}\n{pool}'))
    assert (found.lease, found.labels) == (120, (("zone", "Zürich"),))
    assert [each.pool.most for each in found.pools] == [2]


def test_prices(save):
    assert read_prices(str(save('currency = "€"\nkwh = 0.3\n'))).currency == "€"


def test_an_access_key(save):
    halves = {"public": "ab" * 32, "secret": "cd" * 32, "coordinator": "ef" * 32}
    key = KeyFile(name="ann", role="client", tenant="lab", addresses=("tcp://a:7411",), **halves)
    assert read_key_file(save(key.text())) == key


def test_the_coordinators_keys(save, tmp_path):
    made = SigningKey(tmp_path / "signing.key")
    assert SigningKey(save((tmp_path / "signing.key").read_text())).public == made.public
    assert read_secret(save("ab" * 32 + "\n")) == b"\xab" * 32


def test_a_piped_secret(save, monkeypatch):
    piped = io.BytesIO(save("first\nsécond\n").read_bytes())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    assert _value("TOKEN") == "first\nsécond"


def test_an_ignore_file(save, tmp_path):
    save("résultats\n*.ckpt\n!last.ckpt\n", ".gitignore")
    rules, names = gitignore.rules_in(tmp_path), ("résultats", "a.ckpt", "last.ckpt", "a.py")
    ignored = [name for name in names if gitignore.is_ignored(tmp_path / name, False, rules)]
    assert ignored == ["résultats", "a.ckpt"]


def test_requirements_that_name_others(save):
    pins, base = save("six<2\n", "pins.txt"), save("six\n  -c pins.txt\n", "base.txt")
    assert [*declarations.included(save("-r base.txt\n"))] == [base, pins]


def test_a_projects_python_and_versions(save):
    save("# ours\n3.13.1\n", ".python-version")
    lock = save('[[package]]\nname = "six"\nversion = "1.16.0"\n', "poetry.lock")
    assert declarations.choose_python(declarations.Declarations(project=lock), False, []) == "3.13"
    assert declarations.locked_versions(lock) == ["six==1.16.0"]


def test_a_scripts_header(save):
    script = save('# /// script\n# dependencies = ["six"]\n# ///\n')
    assert declarations.header_of(script) == {"dependencies": ["six"]}


def test_a_models_configuration(save):
    assert read_json(save('{\n"bos_token": "é"\n}\n')) == {"bos_token": "é"}


@pytest.mark.parametrize("read", [settings.read_toml, declarations.table_of])
def test_what_cannot_be_seen_in_an_editor_is_named(tmp_path, read):
    (path := tmp_path / "file").write_text("a = 1\n# café\n", "cp1252")
    with pytest.raises(InvalidValue, match="file, line 2: this is not UTF-8"):
        read(path)
    path.write_text("a =\xa01\n", "utf-8")
    with pytest.raises(InvalidValue, match=r"line 1, column 4\)\. It has no-break spaces"):
        read(path)
