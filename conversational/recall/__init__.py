"""What comes back and how it reads: pure functions and in-process data, no I/O."""
