"""The smallest chat app. It needs no model key."""

from langchain_core.language_models import GenericFakeChatModel
from langgraph.graph import START, MessagesState, StateGraph


async def answer(state: MessagesState) -> dict:
    model = GenericFakeChatModel(messages=iter([f"You said: {state['messages'][-1].text}"]))
    return {"messages": [await model.ainvoke(state["messages"])]}


graph = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile()
