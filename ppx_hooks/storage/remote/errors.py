"""What a failed request means, in words that hold no secret.

A server's answer can quote the signed request with its session token, and a client's error can
quote a signed URL. So only the status, the error's code and the kind of failure are passed on.
"""

import re

_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_SERVICE_ACCOUNT",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
_WORTH_RETRYING = ("RequestTimeout", "NoSuchUpload", "OperationAborted", "IncompleteBody")


class OutageError(ConnectionError):
    """The store did not answer, or said that it cannot serve the request now."""


def no_credentials(scheme: str, url: str) -> PermissionError:
    """Return the error for a store to which no credentials can be shown."""
    return PermissionError(
        f"No usable credentials were found for {url}. Set {_CREDENTIALS[scheme]}."
    )


def explain(error: Exception, scheme: str, url: str) -> OSError:
    """Return the error to raise in place of one of obstore's or botocore's."""
    text = str(error)
    answer = getattr(error, "response", None) or {}
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = status or int(_first(r"status code: (\d{3})", text) or 0)
    code = answer.get("Error", {}).get("Code") or _first(r"<Code>(\w+)</Code>", text)
    said = f"{status} {code}".strip()
    if code in ("NoSuchBucket", "ContainerNotFound"):
        # Not a FileNotFoundError, which callers take for a folder that is still empty.
        return OSError(f"The bucket of {url} does not exist. Create it, or correct the URL.")
    if status in (408, 429) or (status >= 500 and status != 501) or code in _WORTH_RETRYING:
        return OutageError(f"The server of {url} answered {said}.")
    if status in (401, 403) or re.search("Token|Credential|Auth", code):
        return PermissionError(
            f"Access to {url} was refused ({said}). Check the credentials "
            f"({_CREDENTIALS[scheme]}), their permissions, and the bucket's region."
        )
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(f"There is no {url}.")
    if "redirect" in text.lower():
        return OSError(f"The bucket of {url} is in another region. Set AWS_REGION to that one.")
    if status >= 300:
        return OSError(f"The server of {url} answered {said}.")
    how = _first(r"(?i)(timed? ?out|connection refused|dns error|certificate)", text)
    return OutageError(f"The request for {url} got no answer ({how.lower() or 'connection lost'}).")


def _first(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""
