"""The setting `objects`: s3://BUCKET/PREFIX?endpoint=URL&region=NAME&profile=NAME."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from moorage_protocol.errors import InvalidValue, unknown

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{1,254}", re.ASCII)
_ENDPOINT = re.compile(r"https?://(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?(/[\w./-]*)?", re.ASCII)
_OPTIONS = ("endpoint", "region", "profile")
_LONGEST_PREFIX = 512
_EXAMPLE = "such as s3://lab/moorage, or s3://lab/moorage?endpoint=https://HOST:PORT"


class BucketUrl(NamedTuple):
    bucket: str
    prefix: str
    """It ends with a slash, unless it is empty."""
    endpoint: str = ""
    region: str = ""
    profile: str = ""

    def __str__(self) -> str:
        where = f" at {self.endpoint}" if self.endpoint else ""
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/") + where


def _options(query: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name not in _OPTIONS:
            raise unknown("option", name, _OPTIONS)
        if found.setdefault(name, value) != value:
            raise InvalidValue(f"{name} is given two values")
    if "endpoint" in found and not _ENDPOINT.fullmatch(found["endpoint"]):
        raise InvalidValue("give the endpoint as https://HOST:PORT or http://HOST:PORT")
    return found


def parse_bucket_url(text: str) -> BucketUrl:
    """No message repeats the text, in which somebody may have put a secret."""
    try:
        url = urlsplit(text.strip(), allow_fragments=False)
    except ValueError:
        raise InvalidValue(f"give a URL {_EXAMPLE}") from None
    if "@" in url.netloc or "@" in url.query or (":" in url.netloc and "@" in url.path):
        raise InvalidValue(
            "the URL is saved with the log, so it must have no credentials. Put them in "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in ~/.aws/credentials."
        )
    if url.scheme != "s3" or not _NAME.fullmatch(url.netloc):
        raise InvalidValue(f"give a URL that starts with the bucket's name, {_EXAMPLE}")
    folders = [each for each in unquote(url.path).split("/") if each]
    prefix = "".join(f"{each}/" for each in folders)
    if {".", ".."} & {*folders} or not prefix.isprintable():
        raise InvalidValue("the prefix cannot have . or .. as a folder, nor a control character")
    if len(prefix.encode()) > _LONGEST_PREFIX:
        raise InvalidValue(f"the prefix is longer than {_LONGEST_PREFIX} bytes")
    return BucketUrl(url.netloc, prefix, **_options(url.query))
