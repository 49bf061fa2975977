"""Loss terms. Each says which tokens of a decision it scores, and how. Nothing here does I/O."""
