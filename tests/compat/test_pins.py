"""What programs and peers rely on changes only on purpose."""

from pathlib import Path

import pytest

from moorage_protocol import limits
from tests.compat import schema, surface

PINS = Path(__file__).with_name("pins")


def pinned(name):
    return (PINS / name).read_text().splitlines()


def pin(name, lines):
    (PINS / name).write_text("".join(f"{line}\n" for line in lines))


@pytest.fixture(scope="module")
def current():
    return surface.lines()


def test_the_public_surface_is_as_it_is_pinned(current, request):
    lost = surface.broken(pinned("surface.txt"), current)
    assert not lost, "Programs rely on these. Keep them working."
    if request.config.getoption("--refresh"):
        pin("surface.txt", current)
    added = sorted(set(current) - set(pinned("surface.txt")))
    assert not added, "These will be public for good. If so: pytest tests/compat --refresh"


@pytest.mark.parametrize("name", sorted(path.name for path in PINS.glob("surface-*.txt")))
def test_what_a_release_offered_still_holds(name, current):
    assert not surface.broken(pinned(name), current)


def test_the_pin_of_the_previous_release_is_that_of_its_code(old):
    printed = old.python("-P", surface.__file__, text=True)
    assert printed.stdout.splitlines() == pinned("surface-0.2.0.txt"), printed.stderr


@pytest.mark.parametrize(
    ("after", "holds"),
    [
        ("f(a, b=1, d=3, *, c=2)", True),
        ("f(a=0, b=1, c=2, **more)", True),
        ("f(a, b=1, *, c=2, d=None)", True),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, d=3, b=1, *, c=2)", False),
        ("f(a, b=5, *, c=2)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=1)", False),
        ("async f(a, b=1, *, c=2)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_a_signature_may_only_grow_by_what_is_optional(after, holds):
    assert bool(surface.broken(["f(a, b=1, *, c=2)"], [after])) != holds


def test_the_wire_format_changes_only_with_the_protocol(request):
    name = f"protocol-{limits.PROTOCOL}.txt"
    if request.config.getoption("--refresh") and not (PINS / name).exists():
        pin(name, schema.lines())
    assert schema.lines() == pinned(name), (
        "Raise limits.PROTOCOL, and run with --refresh. If this "
        f"protocol is in no release yet, delete {name} and run with --refresh."
    )
