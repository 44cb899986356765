"""Workflow code that tests define, by name."""

SCRIPTS = {}
