"""Faults that leave a step's row to the reconciler."""

from temporalio import activity

from stepstore.history_sink.attempt import RunningAttempt
from stepstore.usage.meter import Meter


def lose_rows(monkeypatch):
    async def write_nothing(*args):
        return False

    monkeypatch.setattr(RunningAttempt, "_write", write_nothing)


def lose_rows_and_model_calls(monkeypatch):
    def read_only_in_the_reconciler(meter, result, read=Meter.read_result):
        return activity.in_activity() or read(meter, result)

    lose_rows(monkeypatch)
    monkeypatch.setattr(Meter, "read_result", read_only_in_the_reconciler)
