"""Seeded property tests of the invariants."""

import tempfile
from itertools import count
from pathlib import Path

import pytest
from helpers import WordHash, ask, assert_valid, echo, react, texts, thread
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from conversational import MemoryMiddleware, SimpleMemory, VectorMemory, with_memory
from conversational.recall.tokens import count_tokens
from conversational.testing import StandInModel

# "A" has a checkpointed thread. "B" and "C" have none.
SESSIONS = st.sampled_from("ABC")
ANY_TEXT = st.text(st.characters(), min_size=1, max_size=40)


class Conversations(RuleBasedStateMachine):
    """Stored once, in order; every prompt is valid; no session sees another."""

    as_middleware = False

    def __init__(self):
        super().__init__()
        self.folder, self.saver, self.numbers = tempfile.TemporaryDirectory(), InMemorySaver(), count()
        self.expected = {name: [] for name in "ABC"}
        self.failing = False
        self.open()

    def open(self):
        self.memory = VectorMemory(Path(self.folder.name, "m.db"), embedder=WordHash())
        self.chats = {name: self.build(self.saver if name == "A" else None) for name in "ABC"}

    def build(self, saver):
        middleware, options = [HumanInTheLoopMiddleware({"weather": True})], {"short_term_messages": 3}
        if self.as_middleware:
            return react(
                self.reply, middleware=[MemoryMiddleware(self.memory, **options), *middleware], checkpointer=saver
            )[1]
        return with_memory(react(self.reply, middleware=middleware, checkpointer=saver)[1], self.memory, **options)

    def reply(self, prompt):
        assert_valid(prompt)
        said = [text for text in texts(prompt) if text.startswith("from-")]
        assert len(said) == len(set(said))
        assert not any(f"from-{other}" in "".join(texts(prompt)) for other in "ABC" if other != self.session)
        if self.failing:
            raise ConnectionError
        return echo(prompt)

    def send(self, session, input):
        self.session = session
        return self.chats[session].invoke(input, thread(session))

    def question(self, session, topic="things"):
        return f"from-{session} about {topic} {next(self.numbers)}"

    @rule(session=SESSIONS)
    def turn(self, session, text=None):
        text = text or self.question(session)
        self.send(session, ask(text, session))
        self.expected[session] += [text, f"Re: {text}"]

    @rule(session=SESSIONS)
    def failure_then_retry(self, session):
        text, self.failing = self.question(session), True
        with pytest.raises(ConnectionError):
            self.send(session, ask(text, session))
        self.failing = False
        self.stored_once_in_order()
        self.turn(session, text)

    @rule(restart=st.booleans())
    def interrupt_then_resume(self, restart):
        text = self.question("A", "weather")
        assert self.send("A", ask(text, "A"))["__interrupt__"]
        self.stored_once_in_order()
        if restart:
            self.reopen()
        self.send("A", Command(resume={"decisions": [{"type": "approve"}] * 2}))
        self.expected["A"] += [text, "Re: Sunny in Rome"]

    @rule()
    def interrupt_never_resumed(self):
        self.send("A", ask(self.question("A", "weather"), "A"))

    @rule(session=st.sampled_from("BC"), turns=st.integers(1, 5))
    def resend(self, session, turns):
        text = self.question(session)
        said = [*self.expected[session][-2 * turns :], text]
        messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(said)]
        self.send(session, {"messages": messages, "session_id": session})
        self.expected[session] += [text, f"Re: {text}"]

    @precondition(lambda self: any(self.expected.values()))
    @rule(session=SESSIONS)
    def undo(self, session):
        self.memory.undo(session)
        del self.expected[session][-2:]

    @rule()
    def reopen(self):
        self.memory.close()
        self.open()

    @invariant()
    def stored_once_in_order(self):
        assert {name: texts(self.memory.history(name)) for name in "ABC"} == self.expected

    def teardown(self):
        self.memory.close()
        self.folder.cleanup()


class ThroughMiddleware(Conversations):
    as_middleware = True


TestWrapper, TestMiddleware = Conversations.TestCase, ThroughMiddleware.TestCase
TestWrapper.settings = TestMiddleware.settings = settings(max_examples=20, stateful_step_count=20)


@settings(max_examples=40)
@given(st.lists(st.tuples(ANY_TEXT, ANY_TEXT, st.none() | ANY_TEXT), min_size=1, max_size=4))
def test_any_text_survives_storage_and_export(turns):
    with tempfile.TemporaryDirectory() as folder, SimpleMemory(Path(folder, "m.db")) as memory, SimpleMemory() as copy:
        given_messages = []
        for number, (question, answer, name) in enumerate(turns):
            messages = [
                HumanMessage(question + "\ud83d", name=name, id=f"q{number}"),
                AIMessage(answer, id=f"a{number}"),
            ]
            given_messages += memory.add(messages, session_id="s") and messages
        memory.dump(Path(folder, "dump.jsonl"))
        copy.load(Path(folder, "dump.jsonl"))
        assert memory.history("s") == copy.history("s") == given_messages


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(["user", "assistant"]), st.integers(1, 600)), min_size=1, max_size=14),
    st.integers(0, 900),
    st.sampled_from(["exchange", "user", "system"]),
)
def test_memory_adds_a_valid_prompt_within_its_budget(said, budget, placement):
    memory, model = VectorMemory(embedder=None), StandInModel()
    memory.pin("diet", 'No "nuts".\n' * said[0][1], session_id="s")
    for number, (role, words) in enumerate(said):
        memory.add([(role, f'topic {number} "quoted"\n' + "word " * words)], session_id="s")
    report = with_memory(model, memory, max_context_tokens=budget, placement=placement).invoke(ask("topic"))[
        "memory_report"
    ]
    assert_valid(model.prompts[0])
    assert sum(map(count_tokens, texts(model.prompts[0]))) - count_tokens("topic") <= report["tokens"] <= budget


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.sampled_from("aab"),
            st.lists(st.sampled_from(["red", "fox", "dog", "runs", "9042", "sky"]), min_size=1, max_size=5),
            st.booleans(),
        ),
        min_size=1,
        max_size=25,
    )
)
def test_a_cache_kept_up_to_date_ranks_as_a_fresh_one(steps):
    def found(memory):
        return [
            (hit.message.id, round(hit.similarity, 4)) for hit in memory.search("red fox 9042", user_id="u", limit=8)
        ]

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "m.db")
        with VectorMemory(path, embedder=WordHash()) as watching, SimpleMemory(path) as writing:
            for session, words, undo in steps:
                writing.add(" ".join(words), session_id=session, user_id="u")
                found(watching)
                if undo:
                    writing.undo("a")
            with VectorMemory(path, embedder=WordHash()) as fresh:
                assert found(watching) == found(fresh)
