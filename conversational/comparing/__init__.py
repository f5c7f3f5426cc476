"""Score settings on a user's own questions."""
