"""The same turn in a deep agent, with its middleware, tools and `DeltaChannel`s."""

from deepagents import create_deep_agent

from benchmarks.turn_agent import InstantModel, look_up

agent = create_deep_agent(InstantModel(), [look_up])
