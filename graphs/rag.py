"""Retrieval over documents in Chroma: `question` in, `answer` out, and memory under `history`."""

from uuid import uuid4

import chromadb
from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict  # Before Python 3.12, the server can describe only this one.

from conversational import local_embeddings, with_memory

DOCUMENTS = [
    "Orders ship within two working days, and delivery takes three to five more.",
    "Any item can be returned within 30 days for a full refund.",
    "Every bicycle frame has a warranty of ten years.",
    "The repair shop is open from Tuesday to Saturday, 9:00 to 17:00.",
]


class State(TypedDict, total=False):
    question: str
    history: list
    documents: list[str]
    answer: str


def build(model, memory, documents=DOCUMENTS):
    embeddings = local_embeddings()
    client = chromadb.EphemeralClient(chromadb.Settings(anonymized_telemetry=False))
    collection = client.create_collection(f"documents-{uuid4().hex}", embedding_function=None)
    collection.add([str(n) for n in range(len(documents))], embeddings.embed_documents(documents), documents=documents)

    def retrieve(state: State):
        found = collection.query([embeddings.embed_query(state["question"])], n_results=2)
        return {"documents": found["documents"][0]}

    def generate(state: State):
        instructions = "Answer from these documents and from the conversation.\n" + "\n".join(state["documents"])
        prompt = [("system", instructions), *state["history"], ("user", state["question"])]
        return {"answer": model.invoke(prompt).text}

    graph = StateGraph(State).add_sequence([retrieve, generate]).add_edge(START, "retrieve").compile(name="rag")
    return with_memory(graph, memory, input_key="question", output_key="answer", history_key="history")
