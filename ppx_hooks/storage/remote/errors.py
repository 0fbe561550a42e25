"""What a failed request means, in words that hold no secret.

A server's answer can quote the signed request with its session token, and a client's error can
quote a signed URL. So only the status, the error's code and the kind of failure are passed on.

An outage is retried for as long as the run lasts, so only what is known to pass counts as one.
"""

import re

from ppx_hooks._support.background import OutageError

_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_SERVICE_ACCOUNT",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
# S3 can give any code in an answer of status 200, and gives the first four with a status of 4xx.
_PASSING_CODES = {
    *("RequestTimeout", "NoSuchUpload", "OperationAborted", "IncompleteBody"),
    *("InternalError", "ServiceUnavailable", "SlowDown", "Throttling"),
}
# The base classes of botocore's errors of the network. obstore tells of its own in the text.
_NO_ANSWER = {"ConnectionError", "HTTPClientError"}


def no_credentials(scheme: str, url: str) -> PermissionError:
    """Return the error for a store to which no credentials can be shown."""
    return PermissionError(
        f"No usable credentials were found for {url}. Set {_CREDENTIALS[scheme]}."
    )


def expired(url: str, sign: str) -> PermissionError:
    """Return the error for credentials that have run out. `sign` is how that showed."""
    return PermissionError(
        f"The credentials for {url} have expired or cannot be renewed ({sign}). Log in again, or "
        "use credentials that renew themselves, such as a role's, and run the script again."
    )


def explain(error: Exception, scheme: str, url: str) -> OSError:
    """Return the error to raise in place of one of obstore's or botocore's."""
    text = str(error)
    if own := re.search(r"credential provider: \S*?(Outage|Permission)Error: (.*)", text):
        return OutageError(own[2]) if own[1] == "Outage" else PermissionError(own[2])
    answer = getattr(error, "response", None) or {}
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = status or int(_first(r"status code: (\d{3})", text) or 0)
    code = answer.get("Error", {}).get("Code") or _first(r"(?:<Code>|\(code: )(\w+)", text)
    said = f"{status or ''} {code}".strip()
    if code in ("NoSuchBucket", "ContainerNotFound"):
        # Not a FileNotFoundError, which callers take for a folder that is still empty.
        return OSError(f"The bucket of {url} does not exist. Create it, or correct the URL.")
    if status in (408, 429) or (status >= 500 and status != 501) or code in _PASSING_CODES:
        return OutageError(f"The server of {url} answered {said}.")
    if re.search("Expired|RefreshRequired", code) or (status and "token request" in text):
        return expired(url, said)
    if status in (401, 403) or re.search("Token|Credential|Auth|Access", code):
        return PermissionError(
            f"Access to {url} was refused ({said}). Check the credentials "
            f"({_CREDENTIALS[scheme]}), their permissions, and the bucket's region."
        )
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(f"There is no {url}.")
    if "redirect" in text.lower():
        return OSError(f"The bucket of {url} is in another region. Set AWS_REGION to that one.")
    if said == "400":  # The answer to a HEAD request has no body that could give the code.
        return OSError(f"The server of {url} answered 400, as for credentials that have expired.")
    if said:
        return OSError(f"The server of {url} answered {said}.")
    if re.search("InvalidCertificate|CERTIFICATE_VERIFY_FAILED", text):
        return OSError(f"The certificate of the server of {url} is not trusted.")
    if "HttpError" in text or any(kind.__name__ in _NO_ANSWER for kind in type(error).__mro__):
        how = _first(r"(?i)(timed? ?out|connection refused|dns error)", text) or "connection lost"
        return OutageError(f"The request for {url} got no answer ({how.lower()}).")
    cause = _first(r"source: (\w+)", text) or type(error).__name__
    return OSError(f"The request for {url} has failed ({cause}). Check the server's address.")


def _first(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""
