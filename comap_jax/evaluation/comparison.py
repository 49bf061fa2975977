"""Compares variants with a reference, task by task."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from comap_jax.console import scored_apart
from comap_jax.errors import UserError
from comap_jax.evaluation.intervals import crossed
from comap_jax.experiment.plan import IMITATION, round_name
from comap_jax.storage.metrics_log import seconds_of


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """Which test tasks were solved, as a digit for each. `tasks` is a digest of their ids."""

    tasks: str
    solved: str

    @property
    def rate(self) -> float:
        return self.solved.count("1") / len(self.solved)


@dataclasses.dataclass(frozen=True)
class Result:
    """All that a table needs of one run. Costs are up to the end of `round`, and count the warm-up."""

    seed: int
    round: int
    #: The run's summary of every round.
    rounds: list[dict[str, Any]]
    outcomes: Outcomes
    warm_up: Outcomes
    without_reflection: Outcomes | None
    training_tokens: int
    expert_queries: int
    seconds: int
    commit: str
    hardware: str
    command: str = ""

    @property
    def scores(self) -> dict[str, Any]:
        return self.rounds[self.round]

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Result":
        nested = {
            name: fields[name] and Outcomes(**fields[name]) for name in ("outcomes", "warm_up", "without_reflection")
        }
        return cls(**{**fields, **nested})


def splits_until(number: int) -> tuple[str, ...]:
    """Those that a run has learnt from by the end of a round."""
    return IMITATION, *map(round_name, range(number + 1))


def seconds_until(number: int, metrics: Sequence[Mapping[str, Any]]) -> float:
    """Spent on collecting and learning by the end of a round, and not on evaluation."""
    splits = splits_until(number)
    return seconds_of(record for record in metrics if record["stage"] in splits)


@dataclasses.dataclass(frozen=True)
class Row:
    """Means over seeds. The difference is from the reference, over the seeds that both have."""

    variant: str
    success: float
    by_seed: dict[int, float]
    difference: float | None
    interval: list[float] | None
    environment_steps: float | None = None
    invalid_rate: float | None = None
    revision_rate: float | None = None
    tokens_per_decision: float | None = None
    exact_match: float | None = None
    delta_f1: float | None = None
    training_tokens: float | None = None
    expert_queries: float | None = None
    real_steps: float | None = None
    minutes: float | None = None
    dev_success: float | None = None


def compare(variants: Mapping[str, Sequence[Result]]) -> list[Row]:
    """A row for each variant. The first is the reference, and its warm-up and its drafts alone get rows too."""
    first, *_ = variants
    reference = {run.seed: run.outcomes for run in variants[first]}

    def row(name: str, own: Mapping[int, Outcomes], **scores: Any) -> Row:
        by_seed = {seed: own[seed].rate for seed in sorted(own)}
        gains = [] if name == first else paired_differences(own, reference)
        difference = statistics.fmean(map(statistics.fmean, gains)) if gains else None
        return Row(name, statistics.fmean(by_seed.values()), by_seed, difference, crossed(gains), **scores)

    rows = []
    for name, runs in variants.items():
        if len({run.seed for run in runs}) < len(runs):
            raise UserError(f"Two runs of {name} have one seed. Give them different names.")
        bound = " (upper bound)" * any(run.scores.get("oracle", False) for run in runs)
        if unwritten := runs[0].scores.get("cannot_write"):
            bound += f" (its model cannot write {unwritten})"
        shown = row(name, {run.seed: run.outcomes for run in runs}, **_means(runs))
        if {_transitions(run) for run in runs} != {_transitions(variants[first][0])}:
            shown = dataclasses.replace(shown, exact_match=None, delta_f1=None)
        rows += [dataclasses.replace(shown, variant=name + bound), *_parts(name, runs)]
        drafts = {run.seed: run.without_reflection for run in runs if run.without_reflection}
        if name == first and drafts:
            rows.append(row(f"{name}, reflection off", drafts))
        if name == first and any(run.round for run in runs):
            rows.append(row(f"{name}, after the warm-up", {run.seed: run.warm_up for run in runs}))
    return rows


def _parts(name: str, runs: Sequence[Result]) -> Iterator[Row]:
    """A row for each benchmark of a mix, and for each other test split."""
    each = {run.seed: scored_apart(run.scores) for run in sorted(runs, key=lambda run: run.seed)}
    for part in each[runs[0].seed]:
        by_seed = {seed: own[part] for seed, own in each.items() if part in own}
        yield Row(f"{name}, on {part}", statistics.fmean(by_seed.values()), by_seed, None, None)


def paired_differences(ours: Mapping[int, Outcomes], theirs: Mapping[int, Outcomes]) -> list[list[int]]:
    """For each shared seed, and each task. There are none unless all played the same tasks."""
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    if len({outcomes.tasks for pair in pairs for outcomes in pair}) != 1:
        return []
    return [[int(a) - int(b) for a, b in zip(own.solved, other.solved, strict=True)] for own, other in pairs]


def _transitions(run: Result) -> str | None:
    """Names the set that its world model was scored on. Scores on different sets do not share a table."""
    return run.scores["world_model"].get("set")


def _means(runs: Sequence[Result]) -> dict[str, float]:
    def figures(run: Result) -> dict[str, float]:
        agent = ("invalid_rate", "revision_rate", "tokens_per_decision", "real_steps")
        return {name: run.scores[name] for name in agent if name in run.scores} | {
            "environment_steps": run.scores.get("environment_steps", run.scores["steps"]),
            **{name: run.scores["world_model"][name] for name in ("exact_match", "delta_f1")},
            "training_tokens": run.training_tokens,
            "expert_queries": run.expert_queries,
            "minutes": run.seconds / 60,
            **({"dev_success": run.scores["dev"]["success_rate"]} if "dev" in run.scores else {}),
        }

    each = list(map(figures, runs))
    return {name: statistics.fmean(own[name] for own in each) for name in each[0] if all(name in own for own in each)}
