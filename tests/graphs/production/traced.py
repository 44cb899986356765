"""A graph for a traced worker."""

import atexit

from langchain_core.tracers.langchain import wait_for_all_tracers

from tests.graphs.patterns.parts import Model, chain, says


def graph(tracer, writes_on=None):
    def write(state):
        return {"log": [Model(answer=lambda messages: "a draft").invoke("write").content]}

    options = {"metadata": {"task_queue": writes_on}} if writes_on else {}
    inner = chain(write=(write, options)).compile(name="subgraph")
    app = chain(plan=says("plan"), inner=inner, review=says("review")).compile(name="app")
    if tracer == "langsmith":  # The environment turns it on.
        atexit.register(wait_for_all_tracers)
        return app, {}
    from langfuse.langchain import CallbackHandler

    return app.with_config(callbacks=[CallbackHandler()]), {}
