"""The HTTP status of each error."""

from starlette.exceptions import HTTPException

from stepstore import errors

_STATUSES = (
    (errors.NotFoundError, 404),
    (errors.TooLargeError, 413),
    (errors.UnavailableError, 503),
    # Never 404, which Temporal's UI takes for a server without /download.
    (errors.BlobError, 410),
    (errors.StepstoreError, 400),
)


def status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error.__cause__, errors.ConfigurationError):  # Such as a blob under another key.
        return 400, str(error)
    return next((code for kind, code in _STATUSES if isinstance(error, kind)), 500), str(error)
