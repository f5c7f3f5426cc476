"""The only part that knows LangGraph."""
