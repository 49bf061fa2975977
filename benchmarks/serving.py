"""Plays a run's test tasks through `comap serve` with OpenAI's client, 64 at once, beside `comap eval`'s own loop.

python -m benchmarks.serving WORKDIR...
"""

import argparse
import asyncio
import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import openai

from benchmarks.machine import RUNS, keep, spread
from comap_jax import envs
from comap_jax.api import trained
from comap_jax.console import Console
from comap_jax.distributed.hosts import Hosts
from comap_jax.evaluation.evaluator import Evaluator
from comap_jax.evaluation.intervals import wilson
from comap_jax.run.context import RolloutContext

GAMES = 64


@contextlib.contextmanager
def served(workdir: str, *options: str) -> Iterator[str]:
    command = [sys.executable, "-m", "comap_jax", "serve", workdir, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr or () if line.startswith("Serving")).split()[-1]
        finally:
            server.terminate()


async def play(url: str, games: Sequence[envs.Environment], tasks: Sequence[str], limit: int) -> dict[str, Any]:
    """Each task's actions, and whether it was solved."""
    unplayed, played = iter(tasks), {}

    async def player(client: openai.AsyncOpenAI, game: envs.Environment) -> None:
        for task in unplayed:
            messages: list[Any] = [{"role": "user", "content": (seen := game.reset(task)).text}]
            while not seen.done and len(messages) < 2 * limit:
                reply = await client.chat.completions.create(model="agent", messages=messages, user=task)
                seen = game.step(action := reply.choices[0].message.content or "")
                messages += {"role": "assistant", "content": action}, {"role": "user", "content": seen.text}
            played[task] = [message["content"] for message in messages[1::2]], seen.success

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        await asyncio.gather(*(player(client, game) for game in games))
    return played


def side_by_side(run: trained.Trained, context: RolloutContext, workdir: str) -> dict[str, float]:
    """Both first play training tasks, untimed, so that nothing compiles and neither has seen the test tasks."""
    settings = run.experiment.env
    tasks, first = (
        context.splits.tasks(settings.test_split)[: run.experiment.evaluation.test_tasks],
        context.splits.tasks(settings.train_split)[:GAMES],
    )
    actor = context.actor(run.prompts, run.memories, run.round)
    evaluator = Evaluator("", run.experiment, actor, Hosts(), Console(quiet=True))
    evaluator.play(scheduler := context.scheduler(run.backbone, run.weights), first)
    began = time.perf_counter()
    episodes = evaluator.play(scheduler, tasks)
    direct = sum(len(episode.steps) for episode in episodes) / (time.perf_counter() - began)

    games = [envs.make(settings.name, **settings.options) for _ in range(GAMES)]
    with served(workdir) as url:
        asyncio.run(play(url, games, first, context.max_steps))
        began, working = time.perf_counter(), time.process_time()
        played = asyncio.run(play(url, games, tasks, context.max_steps))
        seconds, working = time.perf_counter() - began, time.process_time() - working
    rate, solved = sum(len(actions) for actions, _ in played.values()) / seconds, sum(it.success for it in episodes)
    return {
        "served_vs_eval": rate / direct,
        "served_decisions_per_second": rate,
        "eval_decisions_per_second": direct,
        "client_share_of_a_core": working / seconds,
        "served_success": sum(won for _, won in played.values()) / len(tasks),
        "eval_success": solved / len(tasks),
        **dict(zip(("eval_success_low", "eval_success_high"), wilson(solved, len(tasks)), strict=True)),
        "tasks": len(tasks),
    }


def measure(workdir: str) -> tuple[str, dict[str, Any]]:
    run = trained.load(workdir)
    with RolloutContext(run.experiment) as context:
        return run.experiment.env.name, spread([side_by_side(run, context, workdir) for _ in range(RUNS)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workdirs", nargs="+")
    keep("serving", dict(map(measure, parser.parse_args().workdirs)))
