"""A temporary store and Temporal client for your tests, on the local stack.

This module is also a pytest plugin, which pytest loads for every project that has stepstore. So it
imports little until it is used.
"""

import sys

from stepstore.testing.local import Environment, environment

__all__ = ["Environment", "environment"]

if "pytest" in sys.modules:
    from stepstore.testing.fixtures import stepstore_env, stepstore_stack

    __all__ += ["stepstore_env", "stepstore_stack"]
