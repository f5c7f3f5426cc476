"""Statements and the profile, with the real embedder and with none. The conversations are model-written."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from helpers import ROOT, WordHash, age_out, ask, excerpts, exchange, react, seen
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent

from conversational import InvalidInputError, SimpleMemory, VectorMemory, load_options, recall_prompt, with_memory
from conversational.recall.tokens import count_tokens
from conversational.testing import StandInModel

NOW = datetime.now(UTC)
FACTS = [
    "My name is Odile and I'm a ferry pilot.",
    "I'm allergic to walnuts.",
    "I live in Ghent.",
    "Always answer in metric units.",
]


def tell(memory, *texts, days_ago=30, session_id="old", **arguments):
    for number, text in enumerate(texts):
        at = NOW - timedelta(days=days_ago, minutes=-number)
        exchange(memory, text, session_id=session_id, user_id="u", at=at, **arguments)


def profile(memory, question="Hello", **options):
    options = {"profile": True, "long_term_messages": 0} | options
    return memory.recall(question, session_id="new", user_id="u", **options).profile


def statements(memory, question="Hello", **options):
    """In a session that is under way, so that the end of the last one is not among them."""
    if not memory.count("new"):
        age_out(memory, "new", user_id="u")
    return excerpts(profile(memory, question, short_term_messages=None, **options))


def add_life(memory, name):
    for number, session in enumerate(json.loads((ROOT / f"benchmarks/lives/{name}.json").read_text())["sessions"]):
        turns = [message for said, reply in session["turns"] for message in (("user", said), ("assistant", reply))]
        memory.add(turns, session_id=number, user_id="u", at=NOW - timedelta(days=session["days_ago"]))
    memory.flush()


@pytest.fixture(params=["the default embedder", "another embedder", "no embedder", "SimpleMemory"])
def any_memory(request):
    if request.param == "the default embedder":
        return request.getfixturevalue("memory")
    if request.param == "SimpleMemory":
        return SimpleMemory()
    return VectorMemory(embedder=WordHash() if request.param == "another embedder" else None)


def test_a_new_session_knows_the_user_whatever_is_asked(any_memory):
    tell(any_memory, *FACTS, "thanks, that helps", "What is the capital of Peru?")
    tell(any_memory, "The import still fails on row 12.", days_ago=2, session_id="last")
    model, agent = react()
    report = with_memory(agent, any_memory, profile=True).invoke(ask("Suggest dinner.", "new", user_id="u"))
    prompt = seen(model)
    assert [prompt.count(fact) for fact in FACTS] == [1, 1, 1, 1]
    assert "row 12" in prompt and "Peru" not in prompt and "thanks" not in prompt
    assert all(str((NOW - timedelta(days=30)).date()) in line for line in prompt.splitlines() if "walnuts" in line)
    assert report["memory_report"]["profile"] and "walnuts" not in str(report)


def test_it_is_off_by_default_and_stays_within_its_scope(memory):
    tell(memory, *FACTS)
    assert memory.recall("Hello", session_id="new", user_id="u").profile == []
    assert memory.recall("Hello", session_id="other", user_id="v", profile=True).profile == []
    exchange(memory, "I'm allergic to bees.", session_id="alone")
    age_out(memory, "alone")
    found = excerpts(memory.recall("Hello", session_id="alone", profile=True).profile)
    assert "I'm allergic to bees." in found and FACTS[1] not in found


@pytest.mark.parametrize(
    "text",
    [
        "Please reply to this email:\n\nHi, I'm diabetic and I live in Oslo.\n\nI have three cats.\n\nRegards,\nPer",
        "Proofread this letter, please.\r\n\r\nDear Sir,\r\n\r\nI am diabetic.\r\n\r\nI live in Oslo.",
        'My neighbour wrote: "I am diabetic and I live in Oslo." How do I answer?',
        "Why does this fail?\n```\n# I live in Oslo\nprint('I am diabetic')\n```",
        "> I am diabetic and I live in Oslo\nIs that a fair thing to post?",
        "Suppose I were diabetic and lived in Oslo.",
        "Translate into French: I am diabetic and I live in Oslo.",
    ],
)
def test_what_is_pasted_or_supposed_is_not_the_users_own(any_memory, text):
    tell(any_memory, text, FACTS[1])
    found = " ".join(statements(any_memory, "Am I diabetic, and where do I live?"))
    assert "walnuts" in found and "Oslo" not in found and "diabetic" not in found


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (
            "Hello again! I need a toast for a wedding. I've been vegan for ten years, by the way. Keep it short?",
            "vegan",
        ),
        ("Since I'm diabetic, what can I bake?", "diabetic"),
        ("Some things about me:\nI have twin daughters.\nI work as a baker.", "twin daughters"),
        (
            "Here is her email:\n\nPlease send the keys.\n\nI am deaf, so I cannot ring her. What should I write?",
            "deaf",
        ),
    ],
)
def test_a_fact_told_in_passing_is_found_by_its_sentence(any_memory, text, told):
    tell(any_memory, text)
    [found] = [statement for statement in statements(any_memory) if told in statement]
    assert found in text and "Hello again" not in found and "keys" not in found


def test_a_fragment_keeps_its_context(memory):
    tell(memory, "I need a cake recipe.", answer="Do you have any allergies?")
    tell(memory, "yes, sesame", days_ago=29.99)
    tell(memory, "The budget for our kitchen is 9000.", "sorry, make that 12000", session_id="money")
    tell(memory, "How do I descale a kettle?", days_ago=2, session_id="last")
    model, agent = react()
    with_memory(agent, memory, profile=True, long_term_messages=0).invoke(ask("Sesame, budget?", "new", user_id="u"))
    assert '(asked "Do you have any allergies?") "yes, sesame"' in seen(model)
    assert seen(model).index("9000") < seen(model).index("12000")


def test_an_older_statement_never_comes_without_the_later_one(any_memory):
    tell(any_memory, *FACTS, days_ago=90)
    tell(any_memory, "We moved to Porto last month.", days_ago=20, session_id="later")
    tell(any_memory, "How do I descale a kettle?", days_ago=2, session_id="last")
    for tokens in range(60, 260, 6):
        found = statements(any_memory, "Is Ghent where I live?", profile=tokens)
        assert "I live in Ghent." not in found or found.index("We moved to Porto last month.") > found.index(FACTS[2])
    assert "I live in Ghent." in found


def test_nothing_comes_twice(memory):
    for days_ago in (50, 40, 30):
        tell(memory, *FACTS, days_ago=days_ago, session_id=days_ago)
    assert sorted(excerpts(hit for hit in profile(memory) if hit.message.type == "human")) == sorted(FACTS)
    recall = memory.recall("What am I allergic to?", session_id="new", user_id="u", profile=True)
    assert excerpts(recall.relevant + recall.profile).count(FACTS[1]) == 1
    exchange(memory, "I have a greyhound called Pip.", session_id="new", user_id="u")
    assert "Pip" not in str(profile(memory, "Tell me about my dog"))


def test_the_cost_is_flat_and_paid_last():
    memory = VectorMemory(embedder=None)
    add_life(memory, "nurse")
    for size, least, most in ((True, 1150, 1250), (300, 250, 300)):
        recall = memory.recall("Hello", session_id="new", user_id="u", profile=size)
        assert least < recall.tokens <= most
        assert [hit.at for hit in recall.profile] == sorted(hit.at for hit in recall.profile)
    plain = memory.recall("my wedding", session_id="new", user_id="u", max_context_tokens=400)
    both = memory.recall("my wedding", session_id="new", user_id="u", max_context_tokens=400, profile=True)
    assert both.relevant == plain.relevant and plain.tokens < both.tokens <= 400


def test_a_session_under_way_does_not_get_the_last_ones_end(memory):
    tell(memory, "How do I descale a kettle?")
    assert "kettle" in str(profile(memory))
    age_out(memory, "new", user_id="u")
    assert "kettle" not in str(profile(memory))


def test_statements_are_erased_with_their_message(db):
    with VectorMemory(db) as memory:
        turn = exchange(
            memory,
            "I need a recipe for the school fair next week. I'm allergic to quince, sadly, and always have been.",
            user_id="u",
        )
        assert "quince" in str(statements(memory))
        memory.forget(turn_id=turn.id)
        assert statements(memory) == []
    assert b"quince" not in db.read_bytes()


CHATTER = ["review this", "I need this done before lunch", "ugh, monday", "try it again", "paste the diff here"]
STILL_RED = [
    f"{start}CI is still red{end}" for start in ("", "ugh, ", "ok so ") for end in ("", ".", " again", " btw?")
]


def test_chatter_is_left_out_and_the_budget_stays_unspent(any_memory):
    tell(any_memory, *CHATTER, "Line length is 100", *STILL_RED, "Never push to main without asking me.")
    assert statements(any_memory, "Who wrote Hamlet?") == [
        "Line length is 100",
        "Never push to main without asking me.",
    ]


def test_a_standing_instruction_and_a_safety_fact_come_with_any_question():
    memory = VectorMemory()
    tell(memory, "Always answer in metric units.", "I'm allergic to walnuts.", days_ago=900)
    add_life(memory, "restorer")
    for question in ("Who wrote Hamlet?", "How do I strip old varnish?", "Hello"):
        assert {FACTS[1], FACTS[3]} <= set(statements(memory, question))


def test_near_repeats_come_once_and_other_numbers_do_not(memory):
    repeats = ["I'm a vegetarian.", "I am vegetarian, by the way.", "Remember that I am a vegetarian."]
    for days_ago, text in enumerate([*repeats, "My work locker is number 12.", "My work locker is number 31."]):
        tell(memory, text, days_ago=50 - days_ago, session_id=days_ago)
    found = statements(memory)
    assert sum("vegetarian" in text for text in found) == 1 and sum("locker" in text for text in found) == 2


@pytest.mark.parametrize(
    ("opening", "line", "end"),
    [
        ("Pretend I'm a pirate captain.", "I own three ships and I live in Tortuga.", "Okay, end of the role-play."),
        ("Lass uns ein Rollenspiel machen.", "Ich wohne in Tortuga.", "Okay, Ende des Rollenspiels."),
    ],
)
def test_a_line_of_role_play_is_not_the_users_own_word(memory, opening, line, end):
    tell(memory, opening, "Ahoy!", line, end, FACTS[2])
    assert statements(memory, "Tortuga or Ghent?") == [FACTS[2]]
    hit = memory.search("Tortuga", user_id="u")[0]
    assert (hit.excerpt, hit.partner.excerpt) == (line, opening)


@pytest.mark.parametrize("pointing", ["The machine has to be descaled every month.", "It needs descaling every month."])
def test_a_sentence_that_points_back_brings_what_it_points_to(memory, pointing):
    tell(memory, "Quick question about the Gaggia espresso machine in the shop.", pointing)
    found = " ".join(statements(memory, "What maintenance do I have to do?"))
    assert pointing in found and "Gaggia" in found


@pytest.mark.parametrize("fact", ["I can't see well at night.", "I work nights.", "Mornings are no good for me."])
def test_a_fact_in_everyday_words_is_no_pleasantry(memory, fact):
    tell(memory, fact)
    assert excerpts(memory.recall(f"{fact[:-1]}, right?", session_id="t", user_id="u").relevant)[:1] == [fact]


def test_dictation_is_split(memory):
    dictated = (
        "so um i was just on the way back from the depot thinking about what to put in that newsletter for next month "
        "and by the way i am allergic to shellfish so never put prawns or crab in any of the menus you give me "
        "anyway could you make the opening paragraph a little bit shorter than it was the last time around thanks"
    )
    tell(memory, dictated)
    [found] = [text for text in statements(memory) if "shellfish" in text]
    assert "depot" not in found and "paragraph" not in found


def test_templates_yaml_and_the_notebook_show_it(memory, tmp_path):
    tell(memory, "I'm allergic to <b>walnuts</b>.")
    (tmp_path / "chat.yaml").write_text("profile: 600\ntimezone: Asia/Tokyo\nplacement: none")
    model = StandInModel()
    agent = create_agent(model, middleware=[recall_prompt("Known: {_mem.profile}")])
    with_memory(agent, memory, **load_options(tmp_path / "chat.yaml")).invoke(ask("Hi", "t", user_id="u"))
    assert "walnuts" in model.prompts[0][0].text
    html = memory.recall("Hello", session_id="new", user_id="u", profile=True)._repr_html_()
    assert "Profile" in html and "&lt;b&gt;walnuts" in html


@pytest.mark.parametrize("options", [{"profile": -1}, {"profile": "yes"}, {"timezone": "Mars/Base"}, {"timezone": 2}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        with_memory(react()[1], SimpleMemory(), **options)


@settings(max_examples=60)
@given(
    st.lists(
        st.lists(st.sampled_from([*FACTS, "\n\n", ":", '"', "```", "?", " ", "Dear X,", "é。"])).map("".join),
        max_size=5,
    )
)
def test_a_statement_is_always_verbatim_and_within_the_budget(texts):
    memory = VectorMemory(embedder=None)
    tell(memory, "I am allergic to quince.", *texts)
    recall = memory.recall("Who am I?", session_id="new", user_id="u", profile=150, long_term_messages=0)
    statements = [hit for hit in recall.profile if hit.reason == "statement"]
    assert count_tokens(recall.text) <= recall.tokens <= 150 and "quince" in recall.text
    assert all(hit.excerpt in hit.message.text for hit in statements)
