"""What is logged of a shard of training episodes and of a step, and the warnings that a round's logs call for."""

import collections
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from comap_jax.data.episode import UNKNOWN, Episode
from comap_jax.envs.protocol import Language
from comap_jax.evaluation.metrics import agent_metrics, mean
from comap_jax.experiment.plan import round_name
from comap_jax.experiment.settings import Experiment
from comap_jax.objectives.advantages import Advantages, estimate
from comap_jax.objectives.policy import PolicyGradient
from comap_jax.rollout.scheduler import Scheduler
from comap_jax.sampling.sampler import Sampler
from comap_jax.storage.metrics_log import PLACE, MetricsLog
from comap_jax.training.meter import rates

#: Fewer decisions than this could all be one action by chance.
_FEWEST_DECISIONS = 100


def collection_metrics(
    episodes: Sequence[Episode], language: Language, settings: Advantages, typed: bool = True
) -> dict[str, Any]:
    """Practice is told from the agent's own episodes by its groups, which are negative."""
    own = [episode for episode in episodes if episode.group >= 0 and not episode.imagined]
    checked = [episode for episode in episodes if episode.group < 0 and not episode.imagined]
    imagined, steps = [it for it in episodes if it.imagined], [step for episode in own for step in episode.steps]
    scored = itertools.groupby(zip(own, estimate(own, settings), strict=True), lambda pair: pair[0].group)
    groups = [any(any(values) for _, values in group) for _, group in scored]
    return agent_metrics(own, language, typed) | {
        "decisions": len(steps),
        "real_steps": sum(episode.real_steps for episode in episodes),
        "expert_queries": sum(episode.expert_queries for episode in episodes),
        "state_gated": sum(step.state_gated for step in steps),
        "labelled": sum(step.revise_label != UNKNOWN for step in steps),
        "better_actions": sum(step.revise_label == 1 and bool(step.target) for step in steps),
        "draft_entropy": mean(-sum(step.draft.log_probs) for step in steps if step.draft.log_probs),
        "groups": len(groups),
        "groups_with_advantage": sum(groups),
        "imagined_episodes": len(imagined),
        "imagined_steps": sum(len(episode.steps) for episode in imagined),
        "imagined_wins_checked": len(checked),
        "imagined_wins_held_up": sum(episode.success for episode in checked),
    }


def sampling_speed(scheduler: Scheduler, decisions: int) -> dict[str, float]:
    speed = dict(scheduler.usage)
    if not (samplers := [it for it in dict.fromkeys(scheduler.samplers.values()) if isinstance(it, Sampler)]):
        return speed
    tokens = sum(sampler.tokens_read + sampler.tokens_written for sampler in samplers)
    if counts := sum((sampler.counts for sampler in samplers), collections.Counter[str]()):
        speed["lanes_decoding"] = counts["busy_lanes"] / counts["lanes"]
        speed["live_cache_reads"] = counts["live_keys"] / counts["keys"]
    return speed | rates(samplers[0].model, speed["seconds"], tokens, decisions, sum(s.flops for s in samplers))


def step_metrics(shards: Sequence[Mapping[str, Any]], updates: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Whether the run is learning, from a step's lines of the log."""
    groups = sum(shard.get("groups", 0) for shard in shards)
    return {
        "reward": _weighted(shards, "score", "episodes"),
        "success_rate": _weighted(shards, "success_rate", "episodes"),
        "advantage_share": sum(it.get("groups_with_advantage", 0) for it in shards) / groups if groups else None,
        "invalid_rate": _weighted(shards, "invalid_rate", "decisions"),
        "entropy": _weighted(shards, "draft_entropy", "decisions"),
        "kl": _weighted(updates, "kl/policy_gradient", "targets/policy_gradient"),
        "world_model_loss": _weighted(updates, "loss/next_state", "targets/next_state"),
    }


def _weighted(records: Sequence[Mapping[str, Any]], name: str, weight: str) -> float | None:
    pairs = [(it[name], it[weight]) for it in records if it.get(name) is not None and it.get(weight)]
    return statistics.fmean(*zip(*pairs, strict=True)) if pairs else None


def round_metrics(
    log: MetricsLog, rounds: Sequence[Mapping[str, Any]], dev: Sequence[Episode], experiment: Experiment
) -> dict[str, Any]:
    """For the last of `rounds`: the real steps so far, how its practice went, and its warnings."""
    totals, number = collections.defaultdict[str, float](float), rounds[-1]["round"]
    for record in log.records("collect", round_name(number)):
        for name in record.keys() - set(PLACE):
            totals[name] += record[name] or 0
    needs_advantages = experiment.objective_of(number).has(PolicyGradient)
    found: dict[str, Any] = {"warnings": list(warnings_of(rounds, dev, totals, experiment.gates, needs_advantages))}
    if totals["openings"]:
        names = ("openings", *sorted(name for name in totals if name.startswith("imagined_")))
        found["imagination"] = {name.removeprefix("imagined_"): round(totals[name]) for name in names}
    steps = [record.get("real_steps") for record in log.records("collect") if record["step"] <= rounds[-1]["step"]]
    return found if None in steps else found | {"real_steps": sum(filter(None, steps))}


def warnings_of(
    rounds: Sequence[Mapping[str, Any]],
    dev: Sequence[Episode],
    collected: Mapping[str, float],
    has_gate: bool,
    needs_advantages: bool,
) -> Iterator[str]:
    """For the last of `rounds`, given its development episodes and the totals of its `collection_metrics`."""
    *earlier, now = (scores["dev"] for scores in rounds)
    best = max(earlier, key=lambda scores: scores["success_rate"], default=now)
    actions = collections.Counter(step.action.text for episode in dev for step in episode.steps)
    if now["success_rate"] < best["success_rate"] / 2 and now["success_interval"][1] < best["success_rate"]:
        yield (
            f"The policy has collapsed: development success fell from {best['success_rate']:.0%} to "
            f"{now['success_rate']:.0%}. Lower Rounds.learning_rate."
        )
    elif actions.total() >= _FEWEST_DECISIONS and now["success_rate"] < 0.5:
        ((action, count),) = actions.most_common(1)
        if count >= 0.95 * actions.total():
            yield f"The policy has collapsed: {count / actions.total():.0%} of its actions are {action!r}."
    if not rounds[-1]["round"] or now["success_rate"] == 1:  # An agent that always wins has nothing to mend.
        return
    if has_gate and not (collected["revisions"] or now["revisions"]):
        yield "The action gate never opened, so reflection changed no action. Lower Comap.tau_p, tau_q or tau_c."
    if needs_advantages and not collected["groups_with_advantage"]:
        yield (
            "No group had an advantage, so the policy gradient taught nothing: each task's episodes all ended alike. "
            "Raise Rounds.group_size or Decoding.temperature, or use tasks that the agent sometimes solves."
        )
    if collected["openings"] and not collected["imagined_episodes"]:
        yield "No search inside the world model found a win, so the policy had nothing to practise."
    elif collected["imagined_episodes"] == collected["imagined_wins_checked"] > collected["imagined_wins_held_up"]:
        yield (
            f"Only {collected['imagined_wins_held_up']:.0f} of {collected['imagined_wins_checked']:.0f} imagined wins "
            "held up for real, so the policy learnt no others. The world model needs more real steps."
        )
