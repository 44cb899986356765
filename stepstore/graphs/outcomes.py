"""How a run ended, as its callers get it."""

from stepstore._util.text import escape_id
from stepstore.errors import ErasedError, RunCancelledError, StepstoreError
from stepstore.graph_runs.records import RunRow


def missing_output(run: RunRow | None) -> StepstoreError:
    """Why a run that has ended, or is gone, has no output."""
    if run is None or run.is_cleared:
        return ErasedError("This run's thread was deleted. Start it afresh.")
    if run.status in ("cancelled", "rolled_back", "terminated"):
        how = run.status.replace("_", " ")
        return RunCancelledError(f"The run was {how} before it had ended.")
    failure = f" It had failed with {escape_id(run.error)}." if run.error else ""
    return StepstoreError(f"The output of run {run.name!r} is no longer kept.{failure}")
