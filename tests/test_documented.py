"""The README, the manual, the examples and the ready graphs all run."""

import json
import re
import runpy
import subprocess
import sys

import nbclient
import nbformat
import pytest
from helpers import INTRODUCTION, ROOT, age_out, ask, call, react, seen
from langchain_core.messages import AIMessage

import conversational
from conversational.testing import StandInModel
from graphs import supervisor

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|yaml)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_a_pages_code_runs_and_prints_what_it_says(page, tmp_path, monkeypatch, capsys):
    """Pages speak of `model` and `agent` as the reader's own. Here they are stand-ins."""
    monkeypatch.chdir(tmp_path)
    names = dict(zip(("model", "agent"), react(StandInModel().reply), strict=True))
    for language, code, printed in BLOCK.findall(page.read_text()):
        if language == "yaml":
            (tmp_path / "chat.yaml").write_text(code)
        else:
            exec(compile(code, page.name, "exec"), names)
            output = capsys.readouterr().out
            assert output == printed or not printed


def test_links_lead_somewhere_and_every_public_name_is_documented():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
    manual = "".join(page.read_text() for page in PAGES)
    assert [
        name for name in conversational.__all__ if f"`{name}" not in manual or not hasattr(conversational, name)
    ] == []


@pytest.mark.parametrize(
    ("name", "runs", "expected"), [("quickstart", 1, "peanuts"), ("two_agents", 1, "Porto"), ("own_backend", 2, "Miso")]
)
def test_an_example_remembers(name, runs, expected, tmp_path):
    for _ in range(runs):
        done = subprocess.run(
            [sys.executable, ROOT / f"examples/{name}.py"], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
    assert expected in done.stdout.rpartition("? →")[2]


def test_the_support_desk_shows_a_refund_a_masked_card_a_notice_and_an_expiry():
    done = subprocess.run([sys.executable, ROOT / "examples/support.py"], capture_output=True, text=True)
    first, second, third = done.stdout.split("\n--- ")
    assert "RF-90417" in first and "Closed until Monday" in first and "Mill Lane" not in first and "lamp" not in first
    assert "[secret]" in second and "4111" not in second and "RF-90417" not in second and third.endswith(": 0\n")


def test_the_notebook_runs_in_a_real_kernel():
    notebook = nbclient.execute(nbformat.read(ROOT / "examples/inside_a_turn.ipynb", 4), timeout=120)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("text/html" in output.get("data", {}) for output in outputs) >= 5
    assert "<svg" in str(outputs) and outputs[-1]["text"].startswith("Chosen")
    assert any("San Francisco" in output.get("text", "") for output in outputs)


def test_the_served_graphs_remember(db, monkeypatch):
    monkeypatch.setenv("CONVERSATIONAL_MEMORY", str(db))
    served = runpy.run_path(ROOT / "graphs/served.py")
    for name, target in json.loads((ROOT / "graphs/langgraph.json").read_text())["graphs"].items():
        graph = served[target.partition(":")[2]]
        for text in (INTRODUCTION, "What's my name?"):
            result = graph.invoke(ask(text, name, question=text))
            age_out(graph.memory, name)
        assert "Alice" in (result["answer"] if name == "rag" else result["messages"][-1].text)
    assert (
        "30 days" in served["rag_graph"].invoke({"question": "Can I get a refund?", "session_id": "s"})["documents"][0]
    )


def test_the_supervisors_workers_see_the_memory(memory):
    def reply(messages):
        if "arithmetic." in messages[0].text:
            return f"The calculator saw Alice: {'Alice' in seen(model)}"
        return AIMessage("", tool_calls=[call("transfer_to_calculator")]) if messages[-1].type == "human" else "Done"

    model = StandInModel(reply=reply)
    memory.add([INTRODUCTION], session_id="s")
    result = supervisor.build(model, memory).invoke(ask("Multiply"))
    assert "The calculator saw Alice: True" in [message.text for message in result["messages"]]
    assert [message.text for message in memory.history("s")][1:] == ["Multiply", "Done"]
