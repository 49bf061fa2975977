"""A game whose rules differ from one workshop to the next, for methods that learn from experience."""
