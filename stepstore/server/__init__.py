"""Serves an app that has a `langgraph.json` behind the Agent Server's API."""

from stepstore.server.app import AgentServer, create_app
from stepstore.server.worker import running_worker

__all__ = ["AgentServer", "create_app", "running_worker"]
