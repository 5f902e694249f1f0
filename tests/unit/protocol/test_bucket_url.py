import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage_protocol.errors import InvalidValue
from moorage_protocol.host.bucket_url import BucketUrl, parse_bucket_url


@pytest.mark.parametrize(
    "text", ["s3://lab/a b/c", " S3://lab/a%20b/c/\r\n", "s3://lab//a b//c?", "s3://lab/a b/c/?&"]
)
def test_ways_to_write_one_place(text):
    assert parse_bucket_url(text) == BucketUrl("lab", "a b/c/")


def test_options():
    url = parse_bucket_url("s3://lab?region=eu-1&endpoint=http://[::1]:9000&profile=a")
    assert url == BucketUrl("lab", "", "http://[::1]:9000", "eu-1", "a")
    assert str(url) == "s3://lab at http://[::1]:9000"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lab/moorage", "starts with the bucket's name"),
        ("https://lab.s3.example.org/a", "starts with the bucket's name"),
        ("s3://host:9000/lab", "starts with the bucket's name"),
        ("s3://[lab", "give a URL"),
        ("s3://me:hush@lab/a", "no credentials"),
        ("s3://me:hush/more@lab/a", "no credentials"),
        ("s3://lab?endpoint=http://me:hush@host", "no credentials"),
        ("s3://lab?secret=hush", "unknown option 'secret'"),
        ("s3://lab?endpoint_url=http://host", "Did you mean 'endpoint'"),
        ("s3://lab?endpoint=host:9000", "https://HOST:PORT"),
        ("s3://lab?region=a&region=b", "two values"),
        ("s3://lab/a/../b", "cannot have . or .."),
        ("s3://lab/" + "a" * 600, "longer than 512"),
    ],
)
def test_a_mistake_is_named_without_its_secret(text, words):
    with pytest.raises(InvalidValue, match=words) as raised:
        parse_bucket_url(text)
    assert "hush" not in str(raised.value)


@given(st.lists(st.sampled_from([*"/?&=:@%[].# a1\0é", "endpoint=", "http://", "%2F", "%ff"])))
def test_any_text_is_read_or_refused(pieces):
    with contextlib.suppress(InvalidValue):
        url = parse_bucket_url("s3://lab" + "".join(pieces))
        assert url.bucket.startswith("lab")
        assert "//" not in f"/{url.prefix}"
