"""The objects below one s3:// address. Every failure is an OSError."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness.errors import ConfigError


class ChangedMeanwhile(OSError):
    """A conditional write failed, because the object no longer has the expected version."""


class ObjectStore:
    def __init__(self, address: str) -> None:
        scheme, _, root = address.partition("://")
        self.address = address.rstrip("/")
        self._bucket, _, self._prefix = root.strip("/").partition("/")
        if scheme != "s3" or not self._prefix:
            raise ConfigError(f"{address} must be a folder, or an address like s3://bucket/name.")
        # The AWS library would ask the cloud's metadata address for credentials.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError

        config = Config(
            connect_timeout=5,
            retries={"mode": "standard", "total_max_attempts": 3},
            # Many other stores refuse the newer checksums.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        try:
            region = os.environ.get("AWS_REGION") or None
            self._client = boto3.Session(region_name=region).client("s3", config=config)
        except (BotoCoreError, ValueError) as error:
            raise ConfigError(f"Cannot use {self.address}: {error}") from None

    def versions(self) -> dict[str, str]:
        """Each object's version, by its name."""
        prefix, paginator = f"{self._prefix}/", self._client.get_paginator("list_objects_v2")
        with _as_os_errors():
            pages = paginator.paginate(Bucket=self._bucket, Prefix=prefix)
            found = {e["Key"]: e["ETag"] for page in pages for e in page.get("Contents", ())}
        return {key.removeprefix(prefix): v for key, v in found.items() if not key.endswith("/")}

    def get(self, name: str) -> tuple[bytes, str]:
        """The content and its version."""
        with _as_os_errors():
            response = self._request("get_object", name)
            return response["Body"].read(), response["ETag"]

    def put(self, name: str, content: bytes) -> None:
        self._request("put_object", name, Body=content)

    def replace(self, name: str, content: bytes, version: str | None) -> str:
        """Write if the object has `version` (None: does not exist). Returns the new version."""
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            return self._request("put_object", name, Body=content, **condition)["ETag"]
        except FileNotFoundError as error:
            raise ChangedMeanwhile(str(error)) from None

    def delete(self, name: str, version: str | None = None) -> None:
        self._request("delete_object", name, **({"IfMatch": version} if version else {}))

    def _request(self, method: str, name: str, **arguments: Any) -> Any:
        with _as_os_errors():
            key = f"{self._prefix}/{name}"
            return getattr(self._client, method)(Bucket=self._bucket, Key=key, **arguments)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except ClientError as error:
        kinds = {
            "NoSuchKey": FileNotFoundError,
            "PreconditionFailed": ChangedMeanwhile,
            "ConditionalRequestConflict": ChangedMeanwhile,
        }
        raise kinds.get(error.response["Error"].get("Code"), OSError)(str(error)) from None
    except BotoCoreError as error:
        raise OSError(str(error)) from None
