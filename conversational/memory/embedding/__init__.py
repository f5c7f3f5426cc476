"""Making vectors: a query's at once, and the log's in the background."""
