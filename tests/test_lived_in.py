"""Hits and dates in chats that span days, at the defaults. The conversations are model-written."""

import json
import os
import re
import shutil
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from helpers import INTRODUCTION, WordHash, age_out, ask, excerpts, exchange, react, seen
from huggingface_hub import scan_cache_dir

from conversational import VectorMemory, local_embeddings, with_memory

NOON = datetime.now(UTC).replace(hour=12, minute=0)
DAYS = {
    60: [("hiya, I'm Tariq, 41", "Hello!"), ("i live in Dundee", "A fine city."), ("k", "Anything else?")],
    30: [("got the keys!! 8 Harbour Street, boxes everywhere", "Enjoy it."), ("ta", "Any time.")],
    20: [("we talked about getting a dog", "Which kind?"), ("ok deep breaths", "You can do it.")],
    3: [("the gutter is leaking", "Clear it first."), ("and how long does rice keep", "One day.")],
    1: [("my script dies on row 12", "Print that row."), ("it has an empty date", "Skip those."), ("ok bye", "Bye.")],
}


@pytest.fixture
def life(memory):
    for days, turns in DAYS.items():
        for number, turn in enumerate(turns):
            exchange(memory, *turn, session_id=days, user_id="u", at=NOON - timedelta(days=days, minutes=-number))
    return lambda question: excerpts(memory.recall(question, session_id="new", user_id="u").relevant)


def test_a_name_is_found_and_pleasantries_are_not(life):
    assert life("What's my name?")[0] == "hiya, I'm Tariq, 41" and "k" not in life("What's my name?")
    assert life("hi") == life("cheers, ta") == []


def test_a_later_home_comes_with_the_old_one_and_an_echo_does_not(life, memory):
    exchange(memory, "Remind me which town is mine?", "You live in Dundee.", session_id="echo", user_id="u")
    recall = memory.recall("Where do I live?", session_id="new", user_id="u")
    assert {"i live in Dundee", DAYS[30][0][0]} <= set(excerpts(recall.relevant))
    assert "You live in" not in str([(hit.excerpt, hit.partner) for hit in recall.relevant])


@pytest.mark.parametrize("words", ["Where did we leave off?", "ok im back, lets continue", "what were we working on"])
def test_carrying_on_gets_the_end_of_the_last_sitting(life, memory, words):
    exchange(memory, "where were we?", "Let me see.", session_id="earlier today", user_id="u")
    assert life(words) == ["Skip those.", "it has an empty date", "Print that row.", "my script dies on row 12"]


def test_a_question_about_a_time_gets_only_that_time(life):
    assert sorted(life("remind me what we discussed 3 days ago")) == sorted(text for turn in DAYS[3] for text in turn)
    assert life("What did I say in our first conversation?")[0] == "hiya, I'm Tariq, 41"
    spread = life("What did we talk about in the past 25 days?")[:3]
    assert spread == [DAYS[20][0][0], DAYS[3][0][0], DAYS[1][0][0]]


def test_the_block_gives_todays_date_and_that_of_an_old_window(memory):
    model, agent = react()
    chat = with_memory(agent, memory)
    exchange(memory, "My interview is tomorrow", at="2024-06-03")
    chat.invoke(ask("Hello"))
    assert f"{datetime.now(UTC):%A %Y-%m-%d}" in seen(model) and "are from 2024-06-03" in seen(model)
    chat.invoke(ask("Hello again"))
    assert "2 from 2024-06-03, 2 from today" in seen(model)
    age_out(memory)
    chat.invoke(ask("Thanks"))
    assert "<memory>" not in seen(model)


def test_a_message_keeps_its_own_day(location, tmp_path):
    with VectorMemory(location, embedder=None) as memory:
        exchange(memory, "I repotted the fern", at="2025-03-10T19:30-07:00")
        age_out(memory)
        memory.dump(tmp_path / "out.jsonl")
        memory.forget(session_id="s")
        memory.load(tmp_path / "out.jsonl")
        for zone, day in ((None, 10), ("America/Los_Angeles", 10), ("asia/tokyo", 11)):
            hit = memory.recall(f"What did we discuss on {day} March 2025?", session_id="s", timezone=zone).relevant[0]
            assert (hit.excerpt, hit.at.day, hit.reason) == ("I repotted the fern", day, "date")
        assert memory.history("s")[0].model_dump().keys() == memory.history("s")[-2].model_dump().keys()


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "Pacific/Pago_Pago"])
def test_yesterday_is_read_in_the_timezone(zone):
    memory, midnight = VectorMemory(embedder=None), datetime.now(ZoneInfo(zone)).replace(hour=0, minute=0, second=0)
    for text, hours in (("ferns", -24.5), ("moss", -23.5), ("ivy", -0.5)):
        memory.add([text], session_id="old", user_id="u", at=(midnight + timedelta(hours=hours)).timestamp())
    recall = memory.recall("What did we talk about yesterday?", session_id="s", user_id="u", timezone=zone)
    assert sorted(excerpts(recall.relevant)) == ["ivy", "moss"]


@pytest.mark.parametrize("name", ["C++", "C#", "F#"])
def test_a_name_with_a_sign_is_no_mere_letter(name):
    memory = VectorMemory(embedder=None)
    memory.add(
        [f"At work most of the old code is written in {name}, sadly.", "I take vitamin C.", "I got an F."],
        session_id="s",
    )
    assert name in memory.search(name, session_id="s")[0].excerpt


def test_a_dropped_similarity_is_never_shown_as_the_threshold(memory):
    exchange(memory, INTRODUCTION, "")
    age_out(memory)
    for question in ("Which city is home?", "Any fog?", "a bridge", "golden gate"):
        best = max(hit.similarity for hit in memory.search(question, session_id="s", min_similarity=0, limit=20))
        least = round(best + 0.005, 2)
        dropped = memory.recall(question, session_id="s", min_similarity=least, short_term_messages=0).dropped
        assert max(float(number) for item in dropped for number in re.findall(r"0\.\d+", item.reason)) < least


class Crowded(WordHash):
    """The real embedder, with all its cosines pushed above 0.8."""

    real = local_embeddings()

    def embed_documents(self, texts):
        self.texts += texts
        return [[2.0, *vector] for vector in self.real.embed_documents(texts)]


def test_any_embedder_gets_a_working_threshold_once(db):
    for measured in (True, False):
        embedder = Crowded()
        with VectorMemory(db, embedder=embedder) as memory:
            memory.add([{"role": "user", "content": "I keep bees.", "id": "1"}], session_id="s")
            assert memory.search("Any hives or honey?", session_id="s")[0].reason == "meaning"
            assert memory.search("What is the atomic mass of tungsten?", session_id="s") == []
        assert (len(embedder.texts) > 10) == measured
    with VectorMemory(db, embedder=Crowded(), related_cosine=0.3) as memory:
        assert memory.search("What is the atomic mass of tungsten?", session_id="s")


@pytest.fixture
def model_folder(tmp_path):
    [repo] = [repo for repo in scan_cache_dir().repos if repo.repo_id == "Xenova/all-MiniLM-L6-v2"]
    return shutil.copytree(next(iter(repo.revisions)).snapshot_path, tmp_path / "model")


def test_pooling_and_prefixes_come_from_the_models_files(model_folder, db):
    def cosine(memory, query):
        return memory.search(query, session_id="s", min_similarity=0)[0].cosine

    with VectorMemory(db, embedder=f"local:{model_folder}") as memory:
        memory.add(["bees"], session_id="s")
        plain = cosine(memory, "honey")
    prompts = {"prompts": {"query": "question: ", "document": "text: "}}
    (model_folder / "config_sentence_transformers.json").write_text(json.dumps(prompts), encoding="utf-8-sig")
    query, document = local_embeddings().embed_documents(["question: honey", "text: bees"])
    with VectorMemory(db, embedder=f"local:{model_folder}") as memory:
        assert cosine(memory, "honey") == pytest.approx(plain, abs=1e-4)  # Vectors made without them stay usable.
        memory.reindex()
        prefixed = cosine(memory, "honey")
        assert prefixed == pytest.approx(sum(a * b for a, b in zip(query, document, strict=True)), abs=1e-4)
    assert local_embeddings(str(model_folder)).embed_query("honey") == pytest.approx(query, abs=1e-4)
    (model_folder / "1_Pooling").mkdir()
    (model_folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    with VectorMemory(embedder=f"local:{model_folder}") as memory:
        memory.add(["bees"], session_id="s")
        assert cosine(memory, "honey") > prefixed + 0.05


@pytest.mark.skipif(not os.environ.get("CONVERSATIONAL_REQUIRE_ALL"), reason="these two models are a 600 MB download")
@pytest.mark.parametrize(
    ("model", "question", "other"),
    [("e5", "Which city is my home?", "xq zzv"), ("multilingual", "¿Dónde vivo?", "Wie tief ist der Marianengraben?")],
)
def test_other_real_models_find_what_is_related_and_nothing_else(model, question, other):
    import bert

    with VectorMemory(embedder=getattr(bert, model)()) as memory:
        exchange(memory, "I live in San Francisco.")
        age_out(memory)
        assert memory.flush()  # On a busy machine, this NumPy model takes longer than a search waits.
        assert memory.search(question, session_id="s")[0].excerpt == "I live in San Francisco."
        for unrelated in (other, "What is the atomic mass of tungsten?", "Who signed the Magna Carta?"):
            assert len(memory.search(unrelated, session_id="s")) == 0, unrelated


def test_text_that_does_not_suit_the_default_embedder_is_warned_of_once(caplog):
    memory = VectorMemory()  # The shared one may have warned already.
    for text, warnings in [
        ("im losing a war against insects", 0),
        ("Ich wohne seit drei Jahren mit meiner Frau in Graz.", 1),
        ("私は京都に住んでいます。", 1),
    ]:
        exchange(memory, text)
        assert memory.flush() and caplog.text.count("embedder='multilingual'") == warnings
