"""Decides what the page shows."""

import collections
import dataclasses
import difflib
import importlib.resources
import os
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2

from comap_jax.data.episode import UNKNOWN, Episode, Step
from comap_jax.evaluation import tables
from comap_jax.evaluation.comparison import Result, compare, seconds_until
from comap_jax.evaluation.report.charts import Chart, Line
from comap_jax.text import printable

_MOST_POINTS, _MOST_EDGES, _MOST_PAIRS = 200, 40, 40_000
_BY_STEP = {
    "Reward in training": ("reward",),
    "Groups with an advantage, and invalid actions": ("advantage_share", "invalid_rate"),
    "Entropy and KL": ("entropy", "kl"),
    "The world model's loss": ("world_model_loss",),
}


@dataclasses.dataclass(frozen=True)
class Exhibit:
    """What the page shows of one run."""

    result: Result
    #: The lines of its metrics.
    training: Sequence[Mapping[str, Any]]
    #: Episodes to show, by heading.
    episodes: Mapping[str, Sequence[Episode]]
    #: The agent's memory, which is drawn if it is a graph of procedures.
    memory: Any = None


def render(variants: Mapping[str, Sequence[Exhibit]]) -> str:
    """The first variant is the reference."""
    results = {name: [run.result for run in runs] for name, runs in variants.items()}
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_printable)
    environment.globals |= {"UNKNOWN": UNKNOWN, "marked": marked, "outcome_of_draft": _outcome_of_draft}
    environment.filters |= {"percent": "{:.1%}".format, "decimal": "{:.3f}".format}
    template = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        variants=variants,
        headings=tables.HEADINGS,
        rows=list(map(tables.cells, compare(results))),
        charts=list(filter(None, _charts(variants))),
        graph=_graph,
        diagnostics=lambda run: list(filter(None, _diagnostics(run))),
    )


def _printable(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def marked(text: str, other: str) -> list[tuple[str, bool]]:
    """`text` in pieces, each with whether `other` lacks it. Long texts are matched only at their two ends."""
    ours, theirs = (re.findall(r"\w+|\s+|.", each) for each in (text, other))
    if len(ours) * len(theirs) <= _MOST_PAIRS:
        changes = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
        return [("".join(ours[start:stop]), kind != "equal") for kind, start, stop, _, _ in changes if stop > start]
    head = len(os.path.commonprefix((text, other)))  # noqa: RUF071
    tail = len(text) - len(os.path.commonprefix((text[head:][::-1], other[head:][::-1])))  # noqa: RUF071
    return [pair for pair in ((text[:head], False), (text[head:tail], True), (text[tail:], False)) if pair[0]]


def _outcome_of_draft(step: Step) -> str | None:
    if step.draft_outcome:
        return step.draft_outcome.text
    return None if step.revised or step.overruled else step.outcome.text


def _lookup(scores: Any, path: str) -> Any:
    for key in path.split("."):
        scores = scores.get(key) if scores else None
    return scores


def _curve(label: str, runs: Sequence[Result], path: str, dashed: bool = False) -> Line:
    """A score by round, as a mean over the runs that have it."""
    values = collections.defaultdict(list)
    for scores in (scores for run in runs for scores in run.rounds):
        if (value := _lookup(scores, path)) is not None:
            values[scores["round"]].append(value)
    return Line(label, [(number, statistics.fmean(values[number])) for number in sorted(values)], dashed)


def _against_real_steps(label: str, runs: Sequence[Result], path: str, dashed: bool = False) -> Line:
    steps, scores = dict(_curve("", runs, "real_steps").points), _curve("", runs, path).points
    return Line(label, [(steps[number] / 1000, score) for number, score in scores if number in steps], dashed)


def _against_minutes(label: str, runs: Sequence[Exhibit]) -> Line:
    def spent(number: float) -> float:
        reached = (run for run in runs if number < len(run.result.rounds))
        return statistics.fmean(seconds_until(int(number), run.training) for run in reached) / 60

    scores = _curve("", [run.result for run in runs], "success_rate").points if runs[0].training else ()
    return Line(label, [(spent(number), score) for number, score in scores])


def _charts(exhibits: Mapping[str, Sequence[Exhibit]]) -> Iterator[Chart]:
    variants = {name: [run.result for run in runs] for name, runs in exhibits.items()}
    first = next(iter(variants.values()))

    def chart(title: str, path: str, percent: bool = True, **beside: str) -> Chart:
        lines = [_curve(name if len(variants) > 1 else "test", runs, path) for name, runs in variants.items()]
        if len(variants) == len(first) == 1 and path == "success_rate":
            band = [scores.get("success_interval", [scores[path]] * 2) for scores in first[0].rounds]
            lines[0] = dataclasses.replace(lines[0], band=band)
        if len(variants) == 1:
            lines += (_curve(label.replace("_", " "), first, other, dashed=True) for label, other in beside.items())
        return Chart(title, "round", lines, percent)

    yield chart("Success", "success_rate", dev="dev.success_rate", reflection_off="without_reflection.success_rate")
    spent = [_against_real_steps(name, runs, "success_rate") for name, runs in variants.items()]
    spent.insert(1, _against_real_steps("reflection off", first, "without_reflection.success_rate", dashed=True))
    yield Chart("Success against real steps", "thousands of real steps in training", spent, percent=True)
    timed = [_against_minutes(name, runs) for name, runs in exhibits.items()]
    yield Chart("Success against compute", "minutes of collecting and training", timed, percent=True)
    for title, name in (("Delta-F1", "delta_f1"), ("Exact match", "exact_match")):
        beside = {"on_policy": f"world_model_on_policy.{name}", "commonest_reply": f"world_model.baseline.{name}"}
        yield chart(f"World model: {title}", f"world_model.{name}", name != "delta_f1", **beside)
    yield chart("Invalid actions", "invalid_rate", reflection_off="without_reflection.invalid_rate")
    yield chart("Decisions revised", "revision_rate")
    yield chart("Steps an episode", "steps", percent=False, reflection_off="without_reflection.steps")


def _diagnostics(run: Exhibit) -> Iterator[Chart]:
    steps = [record for record in run.training if record["event"] == "step"]
    for title, names in _BY_STEP.items():
        points = ([(it["step"], it[name]) for it in steps if it.get(name) is not None] for name in names)
        lines = [Line(name.replace("_", " "), _thinned(own)) for name, own in zip(names, points, strict=True)]
        yield Chart(title, "step", lines)

    losses, updates, done = collections.defaultdict(list), collections.defaultdict(list), {}
    for record in (record for record in run.training if record["event"] == "train"):
        done[record["step"]] = record["part"]
        so_far = sum(done.values())
        for name, value in record.items():
            if name.startswith("loss/") and value is not None:
                losses[name.removeprefix("loss/")].append((so_far, value))
            elif name.endswith("/policy_gradient") and not name.startswith("targets/") and value is not None:
                updates[name.partition("/")[0].replace("_", " ")].append((so_far, value))
    yield Chart("Policy gradient", "update", [Line(name, _thinned(points)) for name, points in updates.items()])
    yield Chart("Losses", "update", [Line(name, _thinned(points[1:] or points)) for name, points in losses.items()])

    paths = {"world model's confidence": "world_model.calibration.bins", "p": "audit.reflection.calibration.bins"}
    lines = [
        Line(label, [(x, y) for x, y, _ in _lookup(run.result.scores, path) or ()]) for label, path in paths.items()
    ]
    if any(line.points for line in lines):
        yield Chart("Calibration", "probability", [*lines, Line("ideal", [(0.0, 0.0), (1.0, 1.0)], dashed=True)], True)


def _graph(run: Exhibit) -> tuple[list[str], list[tuple[int, int, int]]]:
    """The procedures on the most used edges, and each edge's two places among them and its uses."""
    if not (isinstance(run.memory, dict) and "procedures" in run.memory):
        return [], []
    edges = sorted(run.memory["edges"], key=lambda edge: -edge["uses"])[:_MOST_EDGES]
    nodes = sorted({edge[end] for edge in edges for end in ("from", "to")})
    placed = [(nodes.index(edge["from"]), nodes.index(edge["to"]), edge["uses"]) for edge in edges]
    return [run.memory["procedures"][node] for node in nodes], placed


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return points[:: len(points) // _MOST_POINTS + 1]
