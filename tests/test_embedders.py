"""Embedders: switching, failing, being offline, and OpenAI's wire."""

import os

import pytest
from helpers import INTRODUCTION, WordHash, age_out, ask, excerpts, exchange, free_port, react, run_python
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from conversational import EmbedderMismatchError, EmbeddingError, MemoryRecallError, VectorMemory, with_memory


def fail(texts):
    raise RuntimeError(f"Cannot embed {texts}")


@pytest.mark.parametrize("other", [WordHash(size=32), WordHash(salt="another model of the same size"), "local"])
def test_another_embedder_is_refused_until_a_reindex(location, other, tmp_path):
    with VectorMemory(location, embedder=WordHash()) as memory:
        exchange(memory, "The cat sleeps")
    with VectorMemory(location, embedder=other) as memory:
        for attempt in (
            lambda: with_memory(react()[1], memory),
            lambda: memory.search("cat", session_id="s"),
            lambda: memory.recall("cat", session_id="s"),
        ):
            with pytest.raises(EmbedderMismatchError, match="reindex"):
                attempt()
        assert len(memory.history("s")) == memory.dump(tmp_path / "out.jsonl") == memory.reindex() == 2
        assert memory.search("cat", session_id="s")[0].cosine > 0.4
    with pytest.raises(EmbedderMismatchError):
        with_memory(react()[1], VectorMemory(location, embedder=WordHash()))


def test_an_interrupted_reindex_goes_on_where_it_stopped(db):
    with VectorMemory(db, embedder=WordHash()) as memory:
        for number in range(4):
            memory.add([f"Text {number}"], session_id=number)
    embedder, progress = WordHash(size=32), []
    embedder.before = lambda texts: fail(texts) if texts == ["Text 2"] else None
    with VectorMemory(db, embedder=embedder) as memory, pytest.raises(EmbeddingError):
        memory.reindex()
    embedder.before = lambda texts: None
    with VectorMemory(db, embedder=embedder) as memory:
        memory.reindex(progress=lambda *pair: progress.append(pair))
    assert sorted(text for text in embedder.texts if text.startswith("Text")) == [f"Text {n}" for n in range(4)]
    assert progress[-1] == (4, 4)


def test_a_failing_embedder_costs_no_reply_and_catches_up(db, caplog):
    embedder = WordHash()
    chat = with_memory(react()[1], VectorMemory(db, embedder=embedder))
    chat.invoke(ask("One"))
    chat.memory.flush()
    embedder.before = fail
    result = chat.invoke(ask("The secret parrot"))
    assert result["memory_report"]["stored"] and "RuntimeError" in result["memory_report"]["errors"][0]
    assert chat.memory.flush() is False
    assert chat.memory.search("parrot", session_id="s")[0].cosine is None
    with pytest.raises(MemoryRecallError):
        with_memory(chat, chat.memory, fail_on_recall_error=True).invoke(ask("Three"))
    assert len(caplog.records) == 1 and "parrot" not in caplog.text
    embedder.before = lambda texts: None
    assert chat.memory.search("parrot", session_id="s")[0].cosine > 0.4


def test_one_bad_text_does_not_hold_up_the_rest():
    embedder = WordHash()
    embedder.before = lambda texts: fail(texts) if "Poison" in texts else None
    memory = VectorMemory(embedder=embedder)
    memory.add(["Poison", "The cat sleeps", "The dog barks"], session_id="s")
    assert memory.search("dog", session_id="s")[0].cosine > 0.4


def test_a_question_is_embedded_once_unless_queries_differ_from_documents():
    class Asymmetric(WordHash):
        def embed_query(self, text):
            return super().embed_query(f"query: {text}")

    for embedder, expected in ((WordHash(), ["Hello"]), (Asymmetric(), ["query: Hello", "Hello"])):
        chat = with_memory(react(lambda _: "Hi")[1], VectorMemory(embedder=embedder))
        chat.invoke(ask("Hello"))
        chat.memory.flush()
        assert [text for text in embedder.texts if "Hello" in text] == expected


def test_with_no_network_and_no_model_it_works_warns_once_and_catches_up(db, tmp_path):
    script = """
        import logging, os
        from helpers import INTRODUCTION, age_out, ask, react, seen
        from conversational import with_memory
        from conversational.recall.tokens import count_tokens
        count_tokens("Settle on a counter while downloads are still off")
        del os.environ["CONVERSATIONAL_OFFLINE"]
        logging.getLogger("conversational").addHandler(logging.StreamHandler(sys.stdout))
        model, agent = react()
        with VectorMemory(sys.argv[1]) as memory:
            chat = with_memory(agent, memory)
            chat.invoke(ask(INTRODUCTION))
            age_out(memory)
            assert chat.invoke(ask("What's my name?"))["memory_report"]["errors"]
            assert "Alice" in seen(model)
    """
    nowhere = {
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}",
    }
    assert run_python(script, db, env=os.environ | nowhere).count("could not be loaded") == 1
    with VectorMemory(db) as memory:
        assert memory.search("Which city is home?", session_id="s", min_similarity=0)[0].cosine is not None


def test_a_local_model_in_a_folder_and_keywords_only(tmp_path):
    from huggingface_hub import scan_cache_dir

    [repo] = [repo for repo in scan_cache_dir().repos if repo.repo_id == "Xenova/all-MiniLM-L6-v2"]
    for embedder in (f"local:{next(iter(repo.revisions)).snapshot_path}", None):
        memory = VectorMemory(embedder=embedder)
        exchange(memory, INTRODUCTION)
        age_out(memory)
        [hit, *_] = memory.search("Could you remind me of my name?", session_id="s")
        assert hit.excerpt == INTRODUCTION and (hit.cosine is None) == (embedder is None)
    for bad in ("lcoal", f"local:{tmp_path / 'missing'}", WordHash):
        with pytest.raises(ValueError, match=r"embedder|folder"):
            VectorMemory(embedder=bad)


def test_chat_and_embeddings_over_openais_wire(openai_server):
    memory = VectorMemory(embedder="openai:tiny")
    chat = with_memory(create_agent(ChatOpenAI(model="any"), system_prompt="Be brief."), memory)
    chat.invoke(ask("My name is Alice"))
    age_out(memory)
    assert chat.invoke(ask("What is my name?"))["messages"][-1].text == "I was sent 10 messages."
    memory.flush()
    sent = openai_server.bodies("/chat/completions")[-1]["messages"]
    assert [message["role"] for message in sent] == ["system", *["user", "assistant"] * 4, "user"]
    assert "My name is Alice" in sent[1]["content"] and sent[-1] == {"role": "user", "content": "What is my name?"}
    embedded = [text for body in openai_server.bodies("/embeddings") for text in body["input"]]
    assert len(embedded) == len(set(embedded)) == 12 + 25  # A probe and twelve pairs calibrate the embedder.
    assert {body["model"] for body in openai_server.bodies("/embeddings")} == {"tiny"}
    assert {key for _, _, key in openai_server.requests} == {"Bearer sk-secret-test"}


def test_openai_requests_stay_within_the_apis_limits(openai_server):
    memory = VectorMemory(embedder="openai")
    memory.add(["", " ", "".join(f"词{n}" for n in range(120_000)), *(f"m{n}" for n in range(2100))], session_id="s")
    assert memory.flush() and excerpts(memory.search("m2099", session_id="s"))[0] == "m2099"
    for inputs in (body["input"] for body in openai_server.bodies("/embeddings")):
        sizes = [len(text.encode()) for text in inputs]
        assert len(sizes) <= 2048 and sum(sizes) <= 300_000 and min(sizes) > 0 and max(sizes) <= 8192


def test_openai_errors_hold_no_key_or_text(openai_server, caplog, monkeypatch):
    openai_server.status = 401
    [error] = VectorMemory(embedder="openai").recall("Private", session_id="s").errors
    assert (
        "AuthenticationError" in error
        and "sk-secret" not in error + caplog.text
        and "Private" not in error + caplog.text
    )
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert "export OPENAI_API_KEY" in VectorMemory(embedder="openai").recall("Private", session_id="s").errors[0]
