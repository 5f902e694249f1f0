"""One prefix of a bucket, through boto3. Calls block, and raise `BucketError`."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moorage.store.errors import BucketError
from moorage_protocol.host.bucket_url import parse_bucket_url
from moorage_protocol.limits import MIB
from moorage_protocol.wire.transfer_messages import PART

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

CONNECTIONS = 16
_SIGNED_SECONDS = 300
_ABSENT = ("NoSuchKey", "NoSuchUpload")
_BARE_NOT_FOUND = "404"
"""A proxy says that too, while the store behind it is down."""
_LOST_PARTS = ("InvalidPart", "InvalidPartOrder", "EntityTooSmall")
_PASSING = (408, 409, 429)
_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or fill in ~/.aws/credentials."

Page = tuple[dict[str, int], str]
"""Some names, with when each was written in milliseconds, and the token for any next page."""


class Bucket:
    """Any thread may use it. Names are below the prefix."""

    def __init__(self, url: str) -> None:
        self.url = parse_bucket_url(url)
        self._made: S3Client | None = None
        self._making = threading.Lock()

    def _make_client(self) -> "S3Client":
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            problem = f"{self.url} needs the extra s3: pip install 'moorage[s3]'"
            raise BucketError(problem, may_pass=False) from None
        url = self.url
        session = boto3.Session(region_name=url.region or None, profile_name=url.profile or None)
        if not session.get_credentials():
            raise BucketError(f"there are no credentials for {url}. {_CREDENTIALS}", may_pass=False)
        config = Config(
            signature_version="s3v4",
            connect_timeout=5,
            read_timeout=60,
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=2 * CONNECTIONS,
            # Many stores other than Amazon's refuse its newer checksums.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        return session.client("s3", endpoint_url=url.endpoint or None, config=config)

    @contextlib.contextmanager
    def _client(self, *harmless: str) -> Iterator["S3Client"]:
        """An error with one of these codes only ends the block."""
        try:
            with self._making:
                self._made = self._made or self._make_client()
            yield self._made
        except BucketError:
            raise
        except Exception as error:
            from botocore import exceptions

            if isinstance(error, exceptions.ClientError):
                if (code := error.response.get("Error", {}).get("Code", "")) in harmless:
                    return
                status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
                problem = f"{self.url} answers {code} to {error.operation_name}"
                may_pass = status >= 500 or status in _PASSING or code == _BARE_NOT_FOUND
                raise BucketError(problem, may_pass) from None
            if isinstance(error, exceptions.ProfileNotFound | exceptions.PartialCredentialsError):
                raise BucketError(f"cannot use {self.url}: {error}", may_pass=False) from None
            if isinstance(error, exceptions.BotoCoreError):
                raise BucketError(f"cannot reach {self.url}: {type(error).__name__}") from None
            raise

    def _at(self, name: str) -> dict[str, Any]:
        return {"Bucket": self.url.bucket, "Key": self.url.prefix + name}

    def _under(self, start: str) -> dict[str, Any]:
        return {"Bucket": self.url.bucket, "Prefix": self.url.prefix + start}

    def has_credentials(self) -> bool:
        with contextlib.suppress(BucketError), self._client():
            return True
        return False

    def size_of(self, name: str) -> int | None:
        with self._client(*_ABSENT, _BARE_NOT_FOUND) as s3:
            return s3.head_object(**self._at(name))["ContentLength"]
        with self._client(*_ABSENT) as s3:  # Only an answer with a body says what is not found.
            found = s3.get_object(**self._at(name))
            found["Body"].close()
            return found["ContentLength"]
        return None

    def read(self, name: str, most: int = 0) -> bytes | None:
        """None if it is not there."""
        wanted: dict[str, Any] = {"Range": f"bytes=0-{most - 1}"} if most else {}
        with self._client(*_ABSENT) as s3:
            return s3.get_object(**self._at(name), **wanted)["Body"].read()
        return None

    def pieces(self, name: str) -> Iterator[bytes]:
        """There are none if it is not there."""
        with (
            self._client(*_ABSENT) as s3,
            contextlib.closing(s3.get_object(**self._at(name))["Body"]) as body,
        ):
            yield from body.iter_chunks(MIB)

    def write(self, name: str, data: bytes) -> None:
        with self._client() as s3:
            s3.put_object(**self._at(name), Body=data)

    def write_file(self, name: str, path: Path) -> None:
        """Raises OSError too."""
        with self._client() as s3, path.open("rb") as file:
            from boto3.s3.transfer import TransferConfig

            parts = TransferConfig(PART, max_concurrency=4, multipart_chunksize=PART)
            s3.upload_fileobj(file, **self._at(name), Config=parts)

    def delete(self, name: str) -> None:
        """With its old versions, which a bucket that keeps those would only hide."""
        at = self._at(name)
        with self._client(*_ABSENT) as s3:
            if not s3.delete_object(**at).keys() & {"VersionId", "DeleteMarker"}:
                return
            for page in s3.get_paginator("list_object_versions").paginate(**self._under(name)):
                for each in (*page.get("Versions", ()), *page.get("DeleteMarkers", ())):
                    if each["Key"] == at["Key"]:
                        s3.delete_object(**at, VersionId=each["VersionId"])

    def page(self, start: str, token: str = "") -> Page:
        later: dict[str, Any] = {"ContinuationToken": token} if token else {}
        with self._client() as s3:
            page = s3.list_objects_v2(**self._under(start), **later)
        names = {
            each["Key"].removeprefix(self.url.prefix): int(each["LastModified"].timestamp() * 1000)
            for each in page.get("Contents", ())
        }
        return names, page.get("NextContinuationToken", "") if page.get("IsTruncated") else ""

    def names(self, start: str) -> list[str]:
        found, token = self.page(start)
        while token:
            more, token = self.page(start, token)
            found |= more
        return list(found)

    def begin_upload(self, name: str) -> str:
        with self._client() as s3:
            return s3.create_multipart_upload(**self._at(name))["UploadId"]

    def url_of_part(self, name: str, upload: str, part: int, size: int) -> str:
        """It takes just so many bytes, and none once the upload is finished."""
        terms = {"UploadId": upload, "PartNumber": part + 1, "ContentLength": size}
        with self._client() as s3:
            return s3.generate_presigned_url("upload_part", self._at(name) | terms, _SIGNED_SECONDS)

    def url_to_read(self, name: str) -> str:
        with self._client() as s3:
            return s3.generate_presigned_url("get_object", self._at(name), _SIGNED_SECONDS)

    def finish_upload(self, name: str, upload: str, tags: Sequence[str]) -> None:
        """It may have been finished or dropped already. Only `size_of` tells which."""
        parts: Any = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, 1)]
        with self._client(*_ABSENT, *_LOST_PARTS) as s3:
            s3.complete_multipart_upload(
                **self._at(name), UploadId=upload, MultipartUpload={"Parts": parts}
            )

    def unfinished_uploads(self, start: str) -> list[tuple[str, str]]:
        """The name and the id of each."""
        with self._client() as s3:
            pages = s3.get_paginator("list_multipart_uploads").paginate(**self._under(start))
            uploads = [each for page in pages for each in page.get("Uploads", ())]
        return [(each["Key"].removeprefix(self.url.prefix), each["UploadId"]) for each in uploads]

    def drop_upload(self, name: str, upload: str) -> None:
        with self._client(*_ABSENT) as s3:
            s3.abort_multipart_upload(**self._at(name), UploadId=upload)
