"""The protocol's errors, and the status of each of stepstore's."""

from collections.abc import Mapping

from langgraph_sdk.auth.exceptions import HTTPException as AuthException
from starlette.exceptions import HTTPException

from stepstore import errors

_STATUSES = (
    (errors.NotFoundError, 404),
    (errors.ErasedError, 404),
    (errors.ThreadBusyError, 409),
    (errors.RefusedError, 409),
    (errors.RunCancelledError, 409),
    (errors.TooLargeError, 422),
    (errors.InvalidItemError, 422),
    (errors.UnsendableError, 422),
    (errors.UnavailableError, 503),
    (errors.NoWorkerError, 503),
)


class ApiError(errors.StepstoreError):
    status = 500


class ForbiddenError(ApiError):
    status = 403


class ConflictError(ApiError):
    status = 409


class InvalidError(ApiError):
    status = 422


def not_found(kind: str, id: object) -> errors.NotFoundError:
    """The same for what does not exist, and for what is another user's."""
    return errors.NotFoundError(f"{kind} {str(id)[:200]} not found.")


def answer_to(error: Exception) -> tuple[int, object, Mapping[str, str] | None]:
    """Its status, its `detail` and any headers. Of a fault of the server's, a caller learns little."""
    if isinstance(error, HTTPException | AuthException):
        return error.status_code, error.detail, error.headers
    if isinstance(error, ApiError):
        return error.status, str(error), None
    status = next((code for kind, code in _STATUSES if isinstance(error, kind)), 500)
    if status < 500 or isinstance(error, errors.NoWorkerError):
        return status, str(error), None
    problem = "cannot reach Postgres, S3 or Temporal" if status == 503 else "has failed"
    return status, f"The server {problem} ({type(error).__name__}). Its log says why.", None
