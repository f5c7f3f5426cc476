"""A support desk: a supervisor, two workers with tools, two customers, and one memory. It needs no key.

    pip install langgraph-supervisor
    python examples/support.py

The model is a stand-in that follows a script, so this prints what a real model would be given.
"""

from datetime import UTC, datetime, timedelta
from unittest.mock import patch
from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph_supervisor import create_supervisor

from conversational import VectorMemory, with_memory
from conversational.testing import StandInModel

ORDERS = {"A-1709": {"item": "kettle", "price": 49.0, "state": "delivered"}}
ORDERS["B-2210"] = {"item": "desk lamp", "price": 35.0, "state": "packed"}


def refund(order: str) -> dict:
    """Refund an order."""
    ORDERS[order]["state"] = "refunded"
    return {"id": "RF-90417", "amount": ORDERS[order]["price"], "state": "pending_review"}


def track(order: str) -> dict:
    """Find out where an order is."""
    return ORDERS[order]


def calling(tool, **args):
    return AIMessage("", tool_calls=[{"name": tool, "args": args, "id": uuid4().hex}])


def order_in(messages):
    asked = next(message.text for message in reversed(messages) if message.type == "human")
    return next((order for order in ORDERS if order in asked), None)


def route(messages):
    if messages[-1].type != "human" or not order_in(messages):
        return "Thank you. Is there anything else?"
    return calling("transfer_to_billing" if "money back" in messages[-1].text else "transfer_to_shipping")


def worker(name, tool):
    def reply(messages):
        return "Done." if messages[-1].name == tool.__name__ else calling(tool.__name__, order=order_in(messages))

    return create_agent(StandInModel(reply=reply), [tool], name=name)


supervisor = StandInModel(reply=route)  # Put any chat model here, and in the workers.
desk = create_supervisor([worker("billing", refund), worker("shipping", track)], model=supervisor).compile()

memory = VectorMemory(redact=True, max_age=timedelta(days=90))
chat = with_memory(desk, memory, profile=True, remember_tools=["refund", "track"], shared=["team/support"])


def say(customer, text, days_ago=0):
    """One turn in a new session. Returns the memory block that the supervisor got."""
    with patch("time.time", return_value=(datetime.now(UTC) - timedelta(days=days_ago)).timestamp()):  # For the show.
        chat.invoke({"messages": [("user", text)], "session_id": uuid4(), "user_id": customer})
    return supervisor.prompts[-1][0].text


say("customer-1", "I live at 4 Mill Lane, so leave parcels in the porch.", days_ago=100)
say("customer-1", "My kettle leaks, and I want my money back. It is order A-1709.", days_ago=21)
say("customer-2", "Where is order B-2210? I paid with my card, 4111 1111 1111 1111.", days_ago=2)
monday = datetime.now(UTC) + timedelta(days=7 - datetime.now(UTC).weekday())
memory.pin("warehouse", "Closed until Monday, so nothing ships before then.", user_id="team/support", until=monday)
memory.flush()

print("--- Three weeks after the refund, the first customer asks about it.")
print(say("customer-1", "What happened with my refund?"))
print("\n--- The second customer's card was masked before it was stored.")
print(say("customer-2", "Which card did I pay for the lamp with?"))
print("\n--- The first customer's address, from 100 days ago, has expired.")
print("Messages that mention it:", sum("Mill Lane" in hit.excerpt for hit in memory.browse(user_id="customer-1")))
memory.close()
