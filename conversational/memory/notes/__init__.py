"""Facts and summaries that a language model keeps, for those who opt in. docs/notes.md describes them."""
