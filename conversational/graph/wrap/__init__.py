"""`with_memory`. Nothing outside this package depends on it, or on LangGraph's private names."""
