"""Ready graphs, each wrapped with memory. `langgraph.json` serves them."""
