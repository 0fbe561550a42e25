"""What S3 needs and obstore lacks, through botocore: profiles, and the abort of uploads."""

import contextlib
import datetime
import os
from collections.abc import Collection
from typing import Any

import botocore.config
import botocore.exceptions
import botocore.session

from ppx_hooks._support.background import OutageError
from ppx_hooks._support.console.messages import say
from ppx_hooks.storage.remote import errors

_ERRORS = botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError


class Aws:
    """The settings that botocore finds for a bucket, in ``~/.aws`` or by single sign-on too.

    Attributes:
        options: Those settings, as obstore takes them.
    """

    def __init__(self, bucket: str) -> None:
        self._bucket, self._url = bucket, f"s3://{bucket}"
        self._may_abort = True
        config = botocore.config.Config(
            connect_timeout=5, read_timeout=15, retries={"total_max_attempts": 1}
        )
        try:
            session = botocore.session.Session()
            self._credentials = session.get_credentials()
            if self._credentials is None:
                raise errors.no_credentials("s3", self._url)
            region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
            self._s3 = session.create_client(
                "s3", region, endpoint_url=os.environ.get("AWS_ENDPOINT"), config=config
            )
        except _ERRORS as error:
            refusal = errors.no_credentials("s3", self._url)
            raise PermissionError(f"{refusal} botocore raised {type(error).__name__}.") from None
        self.options = {"credential_provider": self._current_credentials}
        self.options |= {"region": region or "us-east-1", "endpoint": self._s3.meta.endpoint_url}  # type: ignore[dict-item]

    def _current_credentials(self) -> dict[str, Any]:
        try:
            frozen = self._credentials.get_frozen_credentials()  # This renews them when it is time.
        except (*_ERRORS, RuntimeError) as error:
            failure = errors.explain(error, "s3", f"the credentials for {self._url}")
            if not isinstance(failure, OutageError):
                failure = errors.expired(self._url, type(error).__name__)
            raise failure from None
        # botocore gives none that have less than ten minutes left.
        end = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=10)
        keys = {"access_key_id": frozen.access_key, "secret_access_key": frozen.secret_key}
        return keys | {"token": frozen.token, "expires_at": end}

    def abort_uploads(self, prefix: str, keys: Collection[str]) -> None:
        """Abort the unfinished uploads to these keys, which all start with `prefix`."""
        if not self._may_abort:
            return
        self._current_credentials()
        try:
            # MinIO takes a prefix for a whole key, and so finds nothing under a folder.
            for upload in self._uploads(prefix) or self._uploads(""):
                if upload["Key"] in keys:
                    with contextlib.suppress(self._s3.exceptions.NoSuchUpload):
                        self._s3.abort_multipart_upload(
                            Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                        )
            return
        except _ERRORS as error:
            failure = errors.explain(error, "s3", f"{self._url}/{prefix}")
        if isinstance(failure, OutageError):
            raise failure
        self._may_abort = False
        say(
            f"Abandoned uploads cannot be cleaned up. {failure} Allow s3:AbortMultipartUpload and "
            "s3:ListBucketMultipartUploads, or give the bucket a lifecycle rule."
        )

    def _uploads(self, prefix: str) -> list[dict[str, Any]]:
        pages = self._s3.get_paginator("list_multipart_uploads")
        found = pages.paginate(Bucket=self._bucket, Prefix=prefix).search("Uploads")
        return [upload for upload in found if upload is not None]
