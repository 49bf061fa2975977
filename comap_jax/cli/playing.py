"""`comap play`: watch an agent, or play against its world model."""

import argparse
import contextlib
import sys

from comap_jax import envs
from comap_jax.api import trained
from comap_jax.api.inference import Agent, WorldModel
from comap_jax.cli.showing import decision, say
from comap_jax.errors import UserError
from comap_jax.rollout.tasks import spread


def play(arguments: argparse.Namespace) -> None:
    if not (source := arguments.source or arguments.workdir):
        raise UserError("Name the workdir of a run, or an export.")
    loaded = trained.load(source, arguments.round, arguments.set)
    settings = loaded.experiment.env
    with contextlib.closing(envs.make(settings.name, **settings.options)) as env:
        task = arguments.task or spread(env.tasks(settings.test_split))[0]
        first = env.reset(task)
        say(f"{task}\n{env.language.opening(first.text)}")
        limit = settings.max_steps or env.step_limit
        if arguments.manual:
            last = _by_hand(env, WorldModel(loaded), first)
        else:
            last = _watching(env, Agent(loaded), first, task, limit)
        say("\nSolved." if last.success else "\nNot solved.")


def _watching(env: envs.Environment, agent: Agent, seen: envs.Observation, task: str, limit: int) -> envs.Observation:
    agent.reset(seen, task)
    for index in range(limit):
        seen = env.step(agent.act(seen if index else None))
        assert agent.last
        say(decision(agent.last, seen.text))
        if seen.done or (sys.stdin.isatty() and _typed("Enter goes on, and q stops: ") in ("q", None)):
            break
    return seen


def _by_hand(env: envs.Environment, model: WorldModel, seen: envs.Observation) -> envs.Observation:
    opening, turns = seen.text, list[tuple[str, str]]()
    say(f"\n{env.language.instructions}\nCtrl-D stops.")
    while not seen.done and (action := _typed("\n> ")) is not None:
        prediction, seen = model.predict(opening, action, turns), env.step(action)
        say(f"  predicted: {prediction}\n  real:      {seen.text}")
        turns.append((action, seen.text))
    return seen


def _typed(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except EOFError:
        return None
