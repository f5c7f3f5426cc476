"""What `langgraph dev` loads. Importing this opens the memory."""

from graphs import rag, react, supervisor
from graphs.settings import default_memory, default_model

react_graph = react.build(default_model(), default_memory())
rag_graph = rag.build(default_model(), default_memory())
supervisor_graph = supervisor.build(default_model(), default_memory())
