"""The ranker: from a query and a scope's messages to hits. docs/recall.md describes it."""
