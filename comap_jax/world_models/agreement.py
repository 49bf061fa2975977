"""How well a predicted observation agrees with the real one."""

from comap_jax.envs.protocol import Facts, Language


def exact_match(predicted: str, real: str) -> bool:
    return predicted.lower().split() == real.lower().split()


def delta_f1(language: Language, known: Facts, predicted: str, real: str) -> float:
    """F1 over the facts that each text adds to or removes from `known`; 1 if neither changes any."""
    predicted_changes = language.facts(known, predicted) ^ known
    real_changes = language.facts(known, real) ^ known
    total = len(predicted_changes) + len(real_changes)
    return 2 * len(predicted_changes & real_changes) / total if total else 1.0
