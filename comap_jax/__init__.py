"""Co-evolve an LLM agent and a textual world model (COMAP) in JAX."""

# Nothing is imported here: environment workers load this package and must not load JAX.
__version__ = "0.1.0"
