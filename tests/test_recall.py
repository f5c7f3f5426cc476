"""What comes back, with the real embedder. The conversations are model-written."""

import json
import os
from datetime import UTC, datetime, timedelta

import pytest
from helpers import INTRODUCTION, ROOT, age_out, ask, excerpts, exchange, react, run_python, seen, texts

from conversational import VectorMemory, with_memory
from conversational.recall import tokens

NOW = datetime.now(UTC)


def prompt_for(memory, question, **options):
    model, agent = react()
    with_memory(agent, memory, **options).invoke(ask(question))
    return seen(model)


def recalled(memory, question, **options):
    return excerpts(memory.recall(question, session_id="s", **options).relevant)


def test_the_similarity_scale(memory):
    exchange(memory, INTRODUCTION, "Noted.")
    age_out(memory)
    [hit] = memory.recall("What's my name?", session_id="s").relevant
    assert (hit.excerpt, hit.cosine) == (INTRODUCTION, pytest.approx(0.40, abs=0.01)) and hit.similarity >= 0.5
    unrelated = memory.recall("What is the atomic mass of tungsten?", session_id="s")
    assert unrelated.relevant == [] and "too low" in unrelated.dropped[0].reason
    assert (
        recalled(memory, "What's my name?", min_similarity=0.95)
        == recalled(memory, "What's my name?", long_term_messages=0)
        == []
    )


def test_a_related_cosine_of_a_half_gives_the_plain_cosine():
    memory = VectorMemory(related_cosine=0.5)
    memory.add([INTRODUCTION], session_id="s")
    [hit] = memory.search("Which city is home?", session_id="s", min_similarity=0)
    assert hit.similarity == pytest.approx(hit.cosine, abs=1e-4)


def test_a_fact_at_the_end_of_a_very_long_message_is_found(memory):
    exchange(
        memory,
        "The committee reviewed the quarterly figures and approved the minutes. " * 2500
        + "The vault opens with the word marzipan.",
    )
    age_out(memory)
    recall = memory.recall("How do I open the vault?", session_id="s")
    assert "marzipan" in recall.relevant[0].excerpt and recall.tokens < 1000


@pytest.mark.parametrize("older", [1, 8])
def test_a_newer_statement_is_not_lost_behind_older_ones(memory, older):
    sayings = [
        "I work at Acme",
        "I work at Acme in sales",
        "I work for Acme downtown",
        "Acme is where I work",
        "I work at Acme on weekdays",
        "I still work at Acme",
        "I work hard at Acme",
        "I like to work at Acme",
    ]
    for text in sayings[:older]:
        exchange(memory, text, at="2023-01-05")
    exchange(memory, "I now work at Globex", at="2024-03-09")
    age_out(memory)
    prompt = prompt_for(memory, "Where do I work?")
    assert (
        prompt.rindex("Acme") < prompt.index('[2024-03-09] user: "I now work at Globex"') and "[2023-01-05]" in prompt
    )


def test_an_imported_fact_keeps_its_date(memory, tmp_path):
    (tmp_path / "in.jsonl").write_text(
        '{"role": "user", "content": "I went to Paris last week", "timestamp": "2023-05-24"}'
    )
    memory.load(tmp_path / "in.jsonl", session_id="s")
    age_out(memory)
    memory.dump(tmp_path / "out.jsonl")
    memory.forget(session_id="s")
    memory.load(tmp_path / "out.jsonl")
    assert '[2023-05-24] user: "I went to Paris last week"' in prompt_for(memory, "When was I in Paris?")


@pytest.mark.parametrize(
    ("fact", "query", "filler"),
    [
        ("我对花生过敏", "花生", "今天第{}次开会讨论生产计划"),
        ("私は猫を二匹飼っています", "猫", "今日は{}回目の会議がありました"),
        ("ฉันแพ้ถั่วลิสง", "ถั่วลิสง", "วันนี้ประชุมครั้งที่{}เรื่องงาน"),
        ("저는 땅콩을 못 먹어요", "땅콩", "오늘 {}번째 회의를 했어요"),
        ("У меня аллергия на орехи", "орехов", "Сегодня было совещание номер {}"),
        ("J'adore la crème brûlée de São Paulo", "creme brulee", "La réunion numéro {} était longue"),
        ("मुझे मूंगफली से एलर्जी है", "मूंगफली", "आज बैठक संख्या {} हुई"),
    ],
)
def test_any_script_is_found_unchanged(memory, fact, query, filler):
    for number in range(50):
        memory.add([fact if number == 7 else filler.format(number)], session_id="s")
    assert recalled(memory, query)[0] == fact


@pytest.mark.parametrize(
    "questions",
    [
        ["What is my dog's name?"],
        [
            "What is my dog's name?",
            "what's my dog called",
            "Remind me, what is the name of my dog?",
            "Do you know my dog's name?",
            "My dog's name?",
            "Tell me my dog's name",
            "What did I name my dog?",
        ],
    ],
)
def test_repeats_of_a_question_do_not_crowd_out_its_answer(memory, questions):
    exchange(memory, "We adopted a dog and named him Rex.")
    model, agent = react(lambda _: "Let me think about your dog's name.")
    chat = with_memory(agent, memory)
    for number in range(20):
        chat.invoke(ask(questions[number % len(questions)]))
    age_out(memory)
    chat.invoke(ask(questions[0]))
    assert "Rex" in seen(model) and seen(model).count(questions[0]) <= 2
    assert "".join(texts(memory.history("s"))).count("Rex") == 1


@pytest.mark.parametrize("query", ["What happened to ZX-48213?", "zx48213", "status of my order 48213"])
def test_the_exact_code_ranks_first(memory, query):
    for number in range(48190, 48240):
        role = "assistant" if number == 48213 else "user"
        memory.add([(role, f"{'The' if role == 'assistant' else 'My'} order ZX-{number} was delayed.")], session_id="s")
    assert recalled(memory, query)[0] == "The order ZX-48213 was delayed."


def test_a_short_answer_comes_with_its_question(memory):
    exchange(memory, "Which city did you suggest?", "Lisbon.")
    age_out(memory)
    for question in (
        "Tell me about Lisbon",
        "What was the city you suggested?",
        "Which city did you suggest?",
        "and the hotel there?",
    ):
        lines = [line for line in prompt_for(memory, question).splitlines() if line.startswith("- [")]
        assert [line.partition("] ")[2] for line in lines[:2]] == [
            'user: "Which city did you suggest?"',
            'assistant: "Lisbon."',
        ], question
        memory.undo("s")


def test_a_follow_up_is_searched_with_its_context(memory):
    for city, hotel in (("Oslo", "Nordlys"), ("Lisbon", "Azulejo"), ("Kyoto", "Sakura")):
        exchange(memory, f"In {city} we booked the {hotel} hotel.")
    age_out(memory)
    exchange(memory, "Which city did you suggest?", "Lisbon.")
    assert "Azulejo" in recalled(memory, "and the hotel there?")[0]


def test_the_assistants_words_are_found_when_asked_for(memory):
    exchange(memory, "I need something to read on my trip.", "Try the novel Piranesi; it is a short and strange book.")
    for text in ("I read a book every month.", "My book club meets on Mondays.", "I lost my library book."):
        exchange(memory, text)
    age_out(memory)
    assert "Piranesi" in recalled(memory, "Which book did you recommend?")[0]


@pytest.mark.parametrize(
    ("words", "at"),
    [
        ("in May", datetime(2023, 5, 20, tzinfo=UTC)),
        ("on 2023-02-11", datetime(2023, 2, 11, tzinfo=UTC)),
        ("on the 3rd of Sept, 2022", datetime(2022, 9, 3, tzinfo=UTC)),
        ("on 2/13/2023", datetime(2023, 2, 13, tzinfo=UTC)),
        ("today", NOW),
        ("yesterday", NOW - timedelta(days=1)),
        ("last week", NOW - timedelta(days=7)),
        ("last month", NOW.replace(day=1) - timedelta(days=10)),
        ("two weeks ago", NOW - timedelta(days=14)),
    ],
)
def test_a_date_in_the_query_picks_its_time(memory, words, at):
    for dish, when in (("soup", at - timedelta(days=100)), ("curry", at), ("pasta", at - timedelta(days=200))):
        memory.add([f"I cooked {dish} for dinner."], session_id="s", at=when)
    for question in (f"What did I cook {words}?", f"What did we talk about {words}?"):
        assert "curry" in excerpts(memory.search(question, session_id="s"))[0]


def test_a_named_speaker_is_preferred(memory):
    for name, sport in (("Ann", "tennis"), ("Bob", "squash")):
        memory.add([{"role": "user", "name": name, "content": f"I play {sport} on Sundays."}], session_id="s")
    assert [memory.search(f"What does {name} play?", session_id="s")[0].message.name for name in ("Ann", "Bob")] == [
        "Ann",
        "Bob",
    ]


def test_the_budget_is_spent_in_order(memory):
    exchange(memory, "My locker code is 7741.")
    exchange(memory, "My locker is the blue one by the door.")
    age_out(memory)
    memory.pin("diet", "vegan", session_id="s")
    first_fit = {}
    for budget in range(330):
        recall = memory.recall("my locker code", session_id="s", max_context_tokens=budget, long_term_messages=2)
        assert recall.tokens <= budget
        if recall.pinned:
            parts = {
                "pin": True,
                "latest": recall.history,
                "best": recall.relevant,
                "window": len(recall.history) == 6,
                "rest": len(recall.relevant) == 2,
            }
            first_fit = {name: first_fit.get(name, budget) for name, there in parts.items() if there}
    assert sorted(first_fit, key=first_fit.get) == ["pin", "latest", "best", "window", "rest"]


def test_one_huge_message_is_excerpted_and_evicts_nothing(memory):
    exchange(memory, "My locker code is 7741.")
    age_out(memory)
    exchange(memory, "START " + "lorem ipsum " * 3000 + " END")
    recall = memory.recall("my locker code", session_id="s", max_context_tokens=1000)
    assert len(recall.history) == 6 and "7741" in recall.relevant[0].excerpt and 900 < recall.tokens <= 1000
    assert recall.history[4].text.startswith("START") and recall.history[4].text.endswith("END")


def test_what_the_budget_cuts_from_the_window_can_be_recalled_by_relevance(memory):
    exchange(memory, "My locker code is 7741.")
    for _ in range(10):
        age_out(memory)
    assert "7741" in recalled(memory, "my locker code", short_term_messages=None, max_context_tokens=300)[0]


SAMPLES = [
    INTRODUCTION,
    "def f(x):\n    return {k: v ** 2 for k, v in x.items()}",
    "我对花生过敏，请不要放花生。",
    "У меня аллергия на орехи",
    "ฉันแพ้ถั่วลิสง",
    "👩‍👩‍👧🎉",
    "3f9a1c7e-52b4-4d0e 1234567890",
]


def test_tiktoken_counts_and_the_estimate_is_no_lower():
    if not tokens._vocabulary_is_cached():
        reason = "tiktoken's vocabulary is not cached, and tests do not download it; set TIKTOKEN_CACHE_DIR"
        pytest.fail(reason) if os.environ.get("CONVERSATIONAL_REQUIRE_ALL") else pytest.skip(reason)
    import tiktoken

    for text in SAMPLES:
        assert (
            tokens.count_tokens(text)
            == len(tiktoken.get_encoding("cl100k_base").encode(text))
            <= tokens._estimate(text)
        )


def test_no_turn_waits_for_tiktokens_download(tmp_path):
    script = """
        import os, threading, tiktoken.load
        asked = threading.Event()
        tiktoken.load.read_file = lambda url: asked.set() or threading.Event().wait()  # A download that never ends.
        del os.environ["CONVERSATIONAL_OFFLINE"]
        memory = SimpleMemory()
        memory.add(["Hello there"], session_id="s")
        print(memory.recall("Hi", session_id="s").tokens, asked.wait(30))
    """
    counted, attempted = run_python(script, env=os.environ | {"TIKTOKEN_CACHE_DIR": str(tmp_path)}).split()
    assert int(counted) > 2 and attempted == "True"


def test_thanks_recalls_nothing(memory):
    exchange(memory, "I have diabetes.", "Thanks for letting me know.")
    age_out(memory)
    assert recalled(memory, "Thanks!") == []
    assert recalled(memory, "Do I have diabetes?") == ["I have diabetes."]


@pytest.mark.parametrize("fact", ["Can you remember that my locker code is 4471?", "My locker code is 4471, ok?"])
def test_a_fact_put_as_a_question_is_no_repeat(memory, fact):
    exchange(memory, fact)
    age_out(memory)
    assert "4471" in prompt_for(memory, "What's my locker code?")


@pytest.mark.parametrize("correction", ["Actually make that 900.", "Sorry, I meant 900.", "No wait, 900."])
def test_a_correction_comes_with_what_it_corrects(memory, correction):
    exchange(memory, "My budget is 500.")
    exchange(memory, correction)
    age_out(memory)
    assert correction in recalled(memory, "What's my budget?")


def test_a_copied_session_does_not_repeat_the_window(memory):
    exchange(memory, "I keep bees.", user_id="u")
    memory.copy_session("s", "copy")
    assert recalled(memory, "Tell me about my bees", user_id="u") == []


def test_an_id_used_in_another_session_hides_nothing(memory):
    memory.add([{"role": "user", "content": "I keep bees.", "id": "1"}], session_id="other", user_id="u")
    asked = {"role": "user", "content": "Tell me about my bees", "id": "1"}
    assert recalled(memory, asked["content"], user_id="u", messages=[asked]) == ["I keep bees."]


def test_the_estimate_is_near_enough_to_fill_a_profile():
    sessions = json.loads((ROOT / "benchmarks/lives/restorer.json").read_text())["sessions"]
    lines = [f'- [2024-05-20] user: "{said}"' for session in sessions for said, _ in session["turns"]]
    if tokens._vocabulary_is_cached():
        assert 1 <= sum(map(tokens._estimate, lines)) / sum(map(tokens.count_tokens, lines)) < 1.12


def days_named(memory, question):
    """Which of the last 400 days a question picks out, as days ago. With none, all are as good."""
    hits = memory.search(question, session_id="days", limit=400, min_similarity=0)
    return sorted((NOW.date() - hit.at.date()).days for hit in hits if hit._score > hits[-1]._score + 4)


@pytest.fixture(scope="module")
def days():
    with VectorMemory(embedder=None) as memory:
        for day in range(400):
            memory.add([f"Entry {day + 5000}"], session_id="days", at=(NOW - timedelta(days=day)).replace(hour=12))
        yield memory


@pytest.mark.parametrize(
    ("question", "day"),
    [
        ("Was habe ich gestern gekocht?", 1),
        ("Gestern", 1),
        ("昨日何を作った？", 1),
        ("Qu'est-ce que j'ai cuisiné hier ?", 1),
        ("¿Qué cociné hace tres días?", 3),
        ("Что я готовил вчера?", 1),
        ("我前天做了什么菜", 2),
    ],
)
def test_a_day_is_read_in_many_languages(days, question, day):
    assert (NOW.date() - days.search(question, session_id="days", min_similarity=0)[0].at.date()).days == day


@pytest.mark.parametrize("question", ["This may sound odd", "They march on", "Was ist hier mit dem Essen?"])
def test_a_word_that_only_looks_like_a_date_is_none(days, question):
    assert days_named(days, question) == []


@pytest.mark.parametrize("words", ["What have I cooked since {}?", "Was habe ich seit {} gekocht?"])
def test_since_a_month_reaches_to_today(days, words):
    start = (NOW - timedelta(days=100)).replace(day=1)
    german = "Januar Februar März April Mai Juni Juli August September Oktober November Dezember"
    named = days_named(days, words.format(german.split()[start.month - 1] if "seit" in words else f"{start:%B}"))
    assert set(range((NOW - start).days)) <= set(named) and len(named) < 140


def test_german_is_stemmed_and_thanks_and_a_move_are_understood(memory):
    exchange(memory, "Ich wohne in Leipzig.", "Schön.", at="2024-01-05")
    exchange(memory, "Die Wohnungen der Kinder sind zu klein.", "Danke für die Info.", at="2024-02-05")
    exchange(memory, "Wir sind letzte Woche nach Bremen umgezogen.", "Glückwunsch!", at="2024-06-05")
    age_out(memory)
    assert {"Ich wohne in Leipzig.", "Wir sind letzte Woche nach Bremen umgezogen."} <= set(
        recalled(memory, "Wo wohne ich?")
    )
    assert recalled(memory, "Danke!") == recalled(memory, "Merci beaucoup") == recalled(memory, "ありがとう") == []
    assert "Kinder" in memory.search("Wie ist die Wohnung von dem Kind?", session_id="s")[0].excerpt


@pytest.mark.parametrize("words", ["Wo waren wir stehen geblieben?", "On en était où ?", "どこまで話しましたっけ？"])
def test_carrying_on_is_recognised_in_other_languages(memory, words):
    exchange(memory, "my script dies on row 12", "Print that row.", session_id="old", user_id="u", at="2024-01-05")
    assert recalled(memory, words, user_id="u") == ["Print that row.", "my script dies on row 12"]


def test_a_question_in_arabic_is_no_statement(memory):
    memory.add(["أين أسكن أنا وعائلتي؟", "ما هي عاصمة فرنسا؟"], session_id="old", user_id="u")
    age_out(memory, user_id="u")
    assert [
        hit for hit in memory.recall("Hello", session_id="s", user_id="u", profile=True).profile if "؟" in hit.excerpt
    ] == []


def test_the_english_default_warns_once_of_another_language(caplog):
    with VectorMemory() as memory:
        exchange(memory, "I live in Leipzig, near the Café de la Paix.")
        assert memory.flush() and not caplog.records
        for text in ("Ich wohne in Leipzig und habe zwei Katzen.", "私は猫を二匹飼っています"):
            exchange(memory, text)
            memory.flush()
    assert len(caplog.records) == 1 and "multilingual" in caplog.text and "Leipzig" not in caplog.text


def test_the_score_that_orders_hits_is_shown(memory):
    for number in range(8):
        exchange(memory, f"My garden has a bed of {'very ' * number}tall roses, number {number}.")
    age_out(memory)
    hits = memory.search("roses in my garden", session_id="s", limit=8)
    scores = [float(line.split()[0]) for line in str(hits).splitlines()[2:]]
    assert scores == sorted(scores, reverse=True) and max(scores) > 1 and "score" in hits._repr_html_()
    [why] = memory.recall(
        "roses in my garden", session_id="s", long_term_messages=1, explain=hits[-1].message.id
    ).dropped
    assert f"score {scores[-1]}" in why.reason
