"""Writes docs/results.md from results.md.jinja and the files in results/.

python -m benchmarks.tables
"""

import dataclasses
import functools
import json
import pathlib
import statistics
from collections.abc import Sequence
from typing import Any

import jinja2

from benchmarks.machine import RESULTS
from comap_jax.evaluation import tables
from comap_jax.evaluation.comparison import Result, compare

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "results.md"
_LEADING_COLUMNS = 9


def measured(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def experiment(name: str) -> dict[str, list[Result]]:
    """From the results.json of a `comap ablate`."""
    variants = measured(f"experiments/{name}")["variants"]
    return {variant: list(map(Result.from_json, runs)) for variant, runs in variants.items()}


def mean(runs: Sequence[Result], path: str, round: int = -1) -> float:
    """Of a score such as "world_model.delta_f1"."""
    return statistics.fmean(functools.reduce(dict.__getitem__, path.split("."), run.rounds[round]) for run in runs)


def comparison(variants: dict[str, list[Result]], *last: str) -> str:
    """Test success and what it cost, and then the columns `last`. A column that no row has is left out."""
    rows = list(map(tables.cells, compare(variants)))
    wanted = {*tables.HEADINGS[:_LEADING_COLUMNS], *last} - {"Development, %"}
    if all(len(runs) == 1 for runs in variants.values()):
        wanted.remove("Each seed")
    columns = zip(tables.HEADINGS, *rows, strict=True)
    kept = [index for index, (name, *cells) in enumerate(columns) if name in wanted and set(cells) - {"", "0.0"}]
    return tables.markdown([tables.HEADINGS[index] for index in kept], ([row[index] for index in kept] for row in rows))


def difference(variants: dict[str, list[Result]], name: str) -> str:
    """Of a variant from the first, in points and with its interval."""
    return next(tables.cells(row)[3] for row in compare(variants) if row.variant == name)


def against_controls(variants: dict[str, list[Result]]) -> str:
    """Each variant that has a NAME_control, with its paired difference from that."""

    def row(name: str) -> list[str]:
        control, *_, own = map(tables.cells, compare({it: variants[it] for it in (f"{name}_control", name)}))
        return [name, own[1], own[2], control[1], control[2], own[3]]

    headings = ["Method", "Success, %", "Each seed", "Its control, %", "Each seed", "Difference [95% interval]"]
    return tables.markdown(headings, (row(name) for name in variants if f"{name}_control" in variants))


def against_unaided(runs: Sequence[Result]) -> str:
    """The agent, and then each policy with each kind of help that `benchmarks.unaided` gives."""
    seeds = measured("unaided")["seeds"]

    def helped(run: Result, policy: str, kind: str) -> Result:
        solved = seeds[f"seed{run.seed}"][policy][kind]
        return dataclasses.replace(run, outcomes=dataclasses.replace(run.outcomes, solved=solved))

    def row(policy: str, kind: str) -> list[str]:
        *_, own = compare({"full": runs, f"{policy}, {kind}": [helped(run, policy, kind) for run in runs]})
        return tables.cells(own)[:4]

    rows = (row(policy, kind) for policy, kinds in seeds["seed0"].items() for kind in kinds)
    return tables.markdown(["Policy and help", *tables.HEADINGS[1:4]], rows)


def each(runs: Sequence[Result], path: str, round: int = -1) -> str:
    """A score, for every seed."""
    form = ",.0f" if "steps" in path else ".1%"
    return " / ".join(format(mean([run], path, round), form) for run in runs)


def minutes(runs: Sequence[Result]) -> str:
    return " / ".join(f"{run.seconds / 60:.0f}" for run in runs)


def origin(variants: dict[str, list[Result]]) -> str:
    runs = [run for own in variants.values() for run in own]
    commits = dict.fromkeys(commit for run in runs for commit in run.commit.split(", "))
    return (
        f"`{next(run.command for run in runs if run.command)}`. {runs[0].scores['episodes']} tasks of "
        f"`{runs[0].scores['split']}`, on {' and '.join(dict.fromkeys(run.hardware for run in runs))}. "
        f"Commit{'s' * (len(commits) > 1)} {', '.join(commits)}."
    )


def page() -> str:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    functions = (measured, experiment, mean, each, minutes, difference, origin)
    environment.globals |= {it.__name__: it for it in (*functions, comparison, against_controls, against_unaided)}
    environment.filters["percent"] = "{:.1%}".format
    return environment.from_string(pathlib.Path(__file__).with_name("results.md.jinja").read_text()).render()


if __name__ == "__main__":
    PAGE.write_text(page())
