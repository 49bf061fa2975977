"""How full the sampler is on the pod workload, by its own counts. A micro model gives the same counts as any other.

python -m benchmarks.occupancy
"""

import functools
import random

import jax

from benchmarks.machine import keep, spread
from comap_jax import envs
from comap_jax.distributed import sharding
from comap_jax.distributed.mesh import Mesh
from comap_jax.envs.pool import Pool
from comap_jax.evaluation.collected import sampling_speed
from comap_jax.experiment import configuration
from comap_jax.models.config import Architecture
from comap_jax.models.execution import Execution
from comap_jax.models.qwen3 import Qwen3, initial_variables
from comap_jax.models.roles import POLICY, ROLES, WORLD_MODEL
from comap_jax.models.tokenizer import Tokens
from comap_jax.planning.workload import REFLECTION_SHARE, Workload
from comap_jax.rollout.scheduler import Scheduler, Slot
from comap_jax.sampling.sampler import Sampler

CONFIGS = ["alfworld_qwen3_4b", "pod"]
_SIZES, _VOCABULARY, _INSTRUCTION = Workload(), 256, 16


def _near(mean: int, rng: random.Random) -> int:
    return rng.randint(-(-mean // 2), mean * 3 // 2)


def _text(length: int, rng: random.Random) -> Tokens:
    return tuple(rng.choices(range(_VOCABULARY), k=length))


async def _episode(slot: Slot, task: str, seed: str) -> int:
    """Makes COMAP's requests, at the lengths that `comap plan` assumes."""
    rng, of_task = random.Random(seed), random.Random(task)
    systems = {role: _text(_SIZES.opening, random.Random(role)) for role in ROLES}
    history = _text(_near(_SIZES.opening, of_task), of_task)

    async def write(role: str, branch: Tokens, count: int) -> Tokens:
        prompt = systems[role] + history + branch
        return (await slot.generate(role, prompt=prompt, max_tokens=count, temperature=1.0, seed=seed)).tokens

    for _ in range(steps := _near(_SIZES.steps, rng)):
        await slot.call(id)
        action = await write(POLICY, (), _near(_SIZES.action, rng))
        future = action + await write(WORLD_MODEL, action, _near(_SIZES.observation, rng))
        await write(POLICY, future, 1)
        if rng.random() < REFLECTION_SHARE:
            action = await write(POLICY, future + _text(_INSTRUCTION, rng), _near(_SIZES.action, rng))
            await write(WORLD_MODEL, action, _near(_SIZES.observation, rng))
        history += action + _text(_near(_SIZES.observation, rng), rng)
    return steps


def counts(seed: int) -> dict[str, float]:
    """Of one shard, which is what a host collects at a time. On two devices the cache is laid out as on a TPU."""
    experiment, mesh = configuration.load(CONFIGS, [])[0], Mesh(1, 2).build(jax.devices())
    model = Qwen3(Architecture(1, 16, 16, 2, 2, 8, _VOCABULARY), execution=Execution(mesh=mesh))
    variables = sharding.place(initial_variables(model, jax.random.key(0)), mesh)
    sampler = Sampler(model, variables, experiment.batching, experiment.prompting.sampling_length, ROLES)
    jobs = [
        functools.partial(_episode, task=f"{seed}/{index // experiment.rounds.group_size}", seed=f"{seed}/{index}")
        for index in range(experiment.run.shard_episodes)
    ]
    with Pool(functools.partial(envs.make, "household"), workers=0) as pool:
        scheduler = Scheduler(dict.fromkeys(ROLES, sampler), pool, experiment.batching.slots)
        speed = sampling_speed(scheduler, sum(scheduler.run(jobs)))
    mean_lanes = sampler.counts["busy_lanes"] / sampler.counts["passes"]
    return {name: speed[name] for name in ("lanes_decoding", "live_cache_reads")} | {"mean_lanes": mean_lanes}


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    keep("occupancy", {"configs": CONFIGS, **spread([counts(seed) for seed in range(3)])})
