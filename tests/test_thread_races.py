"""Turns race with every erasure. No prompt has another user's text, filtered text or erased text.

Each question holds a token that names its user and its agent, and the stand-in for the model notes those that it sees.
"""

import itertools
import random
import re
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from checkpointers import KINDS, open_saver
from helpers import WordHash, ask, thread
from langchain.agents import create_agent
from langgraph.graph import START, MessagesState, StateGraph

from conversational import InvalidInputError, SessionOwnerError, VectorMemory, with_memory
from conversational.testing import StandInModel

USERS, AGENTS = ("ann", "ben"), ("hr", "sales")
TOKEN = re.compile(r"tok(ann|ben)(hr|sales)(\d+)")
WEIGHTS = {"turn": 12, "intrude": 1, "edit": 2, "forget_turn": 2, "forget_where": 0.5, "chat_turn": 1, "chat_user": 0.7}
FOR_ONE_CALL = [{}, {}, {}, {"store": False}, {"enabled": False}, {"metadata": {"page": 1}}]


class World:
    """Two workers, each with its own memory and agents, on one log and one checkpointer."""

    def __init__(self, memories, saver, is_inner):
        self.clock, self.numbers = itertools.count(), itertools.count()
        # When each question's turn began; when each token's erasure was complete; and every prompt's tokens.
        self.began, self.erased, self.prompts = {}, {}, []
        self.turn_locks = defaultdict(threading.Lock)
        agent = inner = create_agent(StandInModel(reply=self.reply), checkpointer=is_inner or saver)
        if is_inner:  # It has a thread of its own, and a node's function calls it.
            builder = StateGraph(MessagesState).add_node("consult", lambda state: inner.invoke(state))
            agent = builder.add_edge(START, "consult").compile(saver)
        self.workers = [
            {
                name: with_memory(agent, memory, profile=True, metadata={"agent": name}, where={"agent": name})
                for name in AGENTS
            }
            for memory in memories
        ]

    def reply(self, messages):
        question = TOKEN.search(messages[-1].text)[0]
        self.prompts.append(
            (question, {found[0] for message in messages[:-1] for found in TOKEN.finditer(message.text)})
        )
        threading.Event().wait(0.003)
        return "Noted the salary."

    def token(self, user, agent):
        return f"tok{user}{agent}{next(self.numbers)}"

    def act(self, chance):
        user, agent = chance.choice(USERS), chance.choice(AGENTS)
        action = chance.choices(*zip(*WEIGHTS.items(), strict=True))[0]
        getattr(self, action)(chance.choice(self.workers)[agent], user, agent, chance)

    def turn(self, chat, user, agent, chance, owner=None):
        token, name = self.token(user, agent), f"{owner or user}/{agent}/{chance.randrange(2)}"
        with self.turn_locks[name]:  # LangGraph runs one turn at a time on a thread.
            if owner and not chat.get_state(thread(name)).values:
                return
            self.began[token] = next(self.clock)
            options = chance.choice(FOR_ONE_CALL)
            # An intruder may find a thread just deleted, and keep it for a while.
            with suppress(SessionOwnerError):
                chat.invoke(ask(f"My salary is {token}", name, user_id=user), thread(name, memory_options=options))

    def intrude(self, chat, user, agent, chance):
        self.turn(chat, user, agent, chance, owner=USERS[1 - USERS.index(user)])

    def stored(self, chat, user, **filters):
        hits = chat.memory.browse(user_id=user, limit=999, **filters)
        return [(hit, found[0]) for hit in hits if (found := TOKEN.search(hit.excerpt))]

    def note_erased(self, tokens):
        for token in tokens:
            self.erased.setdefault(token, next(self.clock))

    def edit(self, chat, user, agent, chance):
        for hit, token in self.stored(chat, user, where={"agent": agent})[:1]:
            with suppress(InvalidInputError):  # Another has erased it first.
                chat.memory.edit(hit.message.id, f"Edited {self.token(user, agent)}", session_id=hit.session_id)
                self.note_erased([token])

    def forget_turn(self, chat, user, agent, chance, forget=None):
        if stored := self.stored(chat, user):
            hit, token = chance.choice(stored)
            (forget or chat.memory.forget)(user_id=user, turn_id=hit.turn_id)
            self.note_erased([token])

    def forget_where(self, chat, user, agent, chance):
        stored = self.stored(chat, user, where={"agent": agent})
        chat.memory.forget(user_id=user, where={"agent": agent})
        self.note_erased(token for _, token in stored)

    def chat_turn(self, chat, user, agent, chance):
        self.forget_turn(chat, user, agent, chance, chat.forget)

    def chat_user(self, chat, user, agent, chance):
        """Also what was never stored, and the question of each turn that has reached the model."""
        said = [token for token, _ in list(self.prompts) if token.startswith(f"tok{user}")]
        chat.forget(user_id=user)
        self.note_erased(said)


@pytest.mark.parametrize(("seed", "is_inner"), [(0, False), (1, False), (2, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_no_prompt_has_foreign_filtered_or_erased_text(kind, seed, is_inner, request):
    def slow_embedder():
        embedder = WordHash()
        embedder.before = lambda texts: threading.Event().wait(0.01)
        return embedder

    def work(number):
        chance = random.Random(f"{seed}-{number}")
        for _ in range(45):
            world.act(chance)

    location = request.getfixturevalue("postgres" if kind == "postgres" else "db")
    with (
        open_saver(kind, request) as saver,
        VectorMemory(location, embedder=slow_embedder(), related_cosine=0.3) as first,
        VectorMemory(location, embedder=slow_embedder(), related_cosine=0.3) as second,
        ThreadPoolExecutor(4) as pool,
    ):
        world = World([first, second], saver, is_inner)
        list(pool.map(work, range(4)))

    shown = [(question, token) for question, tokens in world.prompts for token in tokens]
    assert len(shown) > 50 and len(world.erased) > 10
    assert [pair for pair in shown if TOKEN.match(pair[0])[1] != TOKEN.match(pair[1])[1]] == [], "another user's"
    assert [pair for pair in shown if TOKEN.match(pair[0])[2] != TOKEN.match(pair[1])[2]] == [], "filtered"
    erased = [(asked, token) for asked, token in shown if world.erased.get(token, float("inf")) < world.began[asked]]
    assert erased == [], "erased"
