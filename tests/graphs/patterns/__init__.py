"""Ordinary LangGraph programs. Plain LangGraph says what each must give."""

from tests.graphs.patterns import (  # noqa: F401
    agents,
    control,
    errors,
    functional,
    interrupts,
    state,
    subgraphs,
)
