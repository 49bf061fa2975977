"""Compiles an experiment's train steps and sampler for a slice, and says whether they fit.

Without the TPU compiler, what is held is still exact, and the step's scratch and arithmetic are estimated from shapes.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from comap_jax.backbones.backbone import architecture, backbone_of
from comap_jax.backbones.settings import Model
from comap_jax.data.rows import Batch
from comap_jax.distributed import sharding
from comap_jax.experiment.settings import Experiment
from comap_jax.models import hub
from comap_jax.models.config import HUB_PRESETS, Architecture, preset
from comap_jax.models.kernels import pallas
from comap_jax.models.qwen3 import Variables
from comap_jax.models.roles import POLICY, ROLES
from comap_jax.models.tokenizer import Tokenizer
from comap_jax.objectives.objective import Objective
from comap_jax.planning import roofline, work, workload
from comap_jax.planning.hlo import Program, Tally
from comap_jax.planning.topologies import Topology, load_compiler
from comap_jax.sampling.cache import Cache
from comap_jax.training.meter import batch_work
from comap_jax.training.trainer import Trainer

_MOST_PADDING = 0.2
#: A step's scratch holds about this many copies of every layer's input, by `Model.rematerialise`. The first was
#: fitted to compiled steps of Qwen3-4B and 8B, and the others count a layer's arrays.
_INPUTS_KEPT = {"layers": 2.4, "elementwise": 14, "nothing": 30}
#: A jitted function, and its arguments as shapes.
Call = tuple[Any, tuple[Any, ...]]


@dataclasses.dataclass(frozen=True)
class Compiled:
    """`scratch` is what a chip needs beyond the arguments."""

    program: Program | None
    scratch: int
    found_room: bool = True


class Estimator:
    def __init__(self, experiment: Experiment, topology: Topology, sizes: workload.Workload) -> None:
        experiment.check_trainable()
        self.experiment, self.topology, self.sizes = experiment, topology, sizes
        self.compiles, self.prompts = load_compiler(), workload.stand_in_prompts(experiment, sizes)
        mesh, local = experiment.mesh.build(topology.devices()), topology.host.devices()
        self.backbone = backbone_of(experiment.model, self.prompts.tokenizer, mesh, _architecture, local)

    def step_call(self, objective: Objective) -> tuple[Call, list[Batch], float]:
        """A train step with its arguments, batches for it, and the decisions in one."""
        backbone, mesh = self.backbone, self.backbone.mesh
        trainer = Trainer(backbone.models, objective, self.experiment.optimizer.build(), self.experiment.lags)
        state, frozen = trainer.state_shapes(backbone.shapes), sharding.abstract(backbone.frozen_shapes, mesh)
        batches, decisions = workload.batches(
            self.experiment, objective, self.sizes, self.prompts, sharding.row_shards(mesh)
        )
        return trainer.call(state, frozen, batches[0]), batches, decisions

    def step(self, objective: Objective) -> tuple[Compiled, int, list[Batch], float]:
        """A compiled train step, the bytes of its state on a chip, batches for it, and the decisions in one."""
        (program, (state, frozen, *rest)), batches, decisions = self.step_call(objective)
        if self.compiles:
            compiled = _compile(program.lower(state, frozen, *rest), _bytes((state, frozen)))
        else:
            shape, packing = self.backbone.model.shape, self.experiment.rows
            inputs = 2 * shape.layers * shape.width * packing.row_length * packing.micro_batch_rows
            kept = round(_INPUTS_KEPT[self.experiment.model.rematerialise] * inputs)
            compiled = Compiled(None, kept + 3 * _bytes(state.weights))
        return compiled, _bytes(state), batches, decisions

    def sampling_calls(self, role: str = POLICY) -> tuple[Variables, Variables, Cache, list[Call]]:
        """The shapes of a role's weights, its backbone and its cache on one host, and its sampler's programs."""
        backbone, experiment = self.backbone.of(role), self.experiment
        own, frozen = (
            sharding.abstract(x, backbone.sampling_mesh) for x in (backbone.sampling_shapes, backbone.frozen_shapes)
        )
        served = dict.fromkeys(ROLES[:1] if experiment.model.are_two else ROLES, frozen | own)
        return own, frozen, *backbone.sampler(served, experiment.batching, experiment.prompting.sampling_length).calls()

    def sampling_memory(self) -> dict[str, int]:
        samplers = list(map(self.sampling_calls, self.experiment.model.roles))
        weights, _, caches, _ = zip(*samplers, strict=True)
        copies = len(self.experiment.round_objective.roles) // len(samplers)
        held = {"weights": _bytes(weights) * copies, "caches": _bytes(caches)}
        if not self.compiles or sum(held.values()) > self.topology.chip.hbm_bytes:  # No useful figure would come.
            return held
        compiled = (
            _compile(program.lower(*arguments), _bytes(arrays))
            for *arrays, calls in samplers
            for program, arguments in calls
        )
        return held | {"scratch": max(program.scratch for program in compiled)}

    def plan(self) -> dict[str, Any]:
        experiment, backbone, topology = self.experiment, self.backbone, self.topology
        frozen, copy = (
            _bytes(sharding.abstract(backbone.frozen_shapes, m)) for m in (backbone.mesh, backbone.sampling_mesh)
        )
        resident = {"backbone": frozen, "sampler_copy": copy * backbone.samples_from_a_copy}
        memory, objectives = {}, {"warm_up": experiment.warmup_objective, "rounds": experiment.round_objective}
        warm_up, rounds = ({t.name for ts in each.learners.values() for t in ts} for each in objectives.values())
        # Compiling is slow, and a step that has all of another's terms needs more memory than it.
        phases = ["warm_up"] if not experiment.rounds.count else ["rounds"] if warm_up <= rounds else list(objectives)
        for phase in phases:
            compiled, state, batches, decisions = self.step(objectives[phase])
            memory[phase] = resident | {"state": state, "scratch": compiled.scratch}
        memory["sampling"] = resident | {"state": state} | (sampling := self.sampling_memory())
        if experiment.lags and "rounds" in memory:
            memory["rounds"] |= {"sampler": sampling["weights"] + sampling["caches"]}

        peak = max(sum(parts.values()) for parts in memory.values())
        result = {
            "topology": topology.name,
            "slices": topology.slices,
            "hosts": topology.hosts,
            "mesh": dict(backbone.mesh.shape),
            "fits": peak <= topology.chip.hbm_bytes and compiled.found_room,
            "compiled": self.compiles,
            "peak_hbm_bytes": peak,
            "hbm_bytes": topology.chip.hbm_bytes,
            "memory": memory,
            "workload": dataclasses.asdict(self.sizes),
        }
        if compiled.found_room:
            result |= self._costs(compiled.program, batches, decisions, copy or memory["sampling"]["weights"] // 2)
        return result | {"advice": list(self._advice(result))}

    def _costs(self, program: Program | None, batches: list[Batch], decisions: float, weights: int) -> dict[str, Any]:
        experiment, model, topology = self.experiment, self.backbone.model, self.topology
        works = [batch_work(self.backbone.models, batch) for batch in batches]
        useful, tokens, padding = (
            float(np.mean([each[name] for each in works])) for name in ("flops", "tokens", "padding")
        )
        # Padding is computed too, and recomputing the layers adds up to a half.
        guessed = Tally(1.5 * useful * (1 + padding / tokens) / self.backbone.mesh.size)
        tally = work.tally(program, model, batches) if program else guessed
        scopes = " ".join(it.scope for it in program.instructions()) if program else ""
        flops, step = tally.flops * self.backbone.mesh.size, roofline.step_seconds(tally, topology)
        to_sample = roofline.decision_seconds(experiment, model.shape, self.sizes, weights, topology)
        run = roofline.run_seconds(experiment, self.sizes, topology.hosts, step["step_seconds"] / decisions, to_sample)
        return {
            "step": {
                "row_length": experiment.packing.row_length,
                "batch_decisions": experiment.packing.batch_decisions,
                "tokens_per_decision": tokens / decisions,
                "padding_share": padding / (tokens + padding),
                "flops": flops,
                "useful_flops": useful,
                "flops_ratio": flops / useful,
                "kernels": [name for name in pallas.PRODUCTS if name in scopes],
                "collectives": dict(sorted(tally.collectives.items())),
            },
            "roofline_estimate": step | run,
        }

    def _advice(self, result: dict[str, Any]) -> Iterator[str]:
        experiment, memory, hosts = self.experiment, result["memory"], self.topology.hosts
        if not self.compiles:
            yield (
                "There is no TPU compiler here, so scratch and arithmetic are rough estimates, and collectives are "
                "left out. On x86-64 Linux, scripts/install_tpu_compiler.sh installs it."
            )
        model, packing, rows = experiment.model, experiment.packing, sharding.row_shards(self.backbone.mesh)
        over = {phase: sum(parts.values()) - result["hbm_bytes"] for phase, parts in memory.items()}
        if (excess := over.pop("sampling")) > 0:
            length = experiment.prompting.sampling_length
            tokens = experiment.batching.cache_tokens or experiment.batching.slots * length
            tokens = math.floor(tokens * (1 - excess / memory["sampling"]["caches"]) / length) * length
            yield (
                f"Set Batching.cache_tokens = {tokens}, or shorten Prompting.context_length."
                if tokens > 0
                else "One host cannot hold the model for sampling. Choose chips with more memory, or a smaller model."
            )
        if max(over.values()) > 0:
            context = experiment.prompting.context_length
            changes = {
                'set Model.rematerialise = "layers"': model.rematerialise != "layers",
                "set Packing.micro_batch_rows = 1": packing.micro_batch_rows > 1,
                f"lower Packing.row_length towards {context}": packing.row_length > context,
                "set Rounds.lag = 0": experiment.lags,
                "set Mesh.fsdp = -1": experiment.mesh.fsdp != -1,
                "set Model.lora = @Lora()": model.pretrained and not model.lora,
                "choose a larger slice": True,
            }
            yield f"To make room for training, {', or '.join(change for change, helps in changes.items() if helps)}."
        if result["fits"] and (step := result["step"])["padding_share"] > _MOST_PADDING:
            rows *= packing.micro_batch_rows
            decisions = 2 ** math.ceil(math.log2(3 * rows * packing.row_length / step["tokens_per_decision"]))
            yield (
                f"{step['padding_share']:.0%} of the step is padding. To fill {rows} rows at once, set "
                f"Packing.batch_decisions = {decisions}, Packing.row_multiple = {rows} and "
                f"Packing.max_rows = {4 * rows}."
            )
        episodes = experiment.rounds.tasks * experiment.rounds.group_size
        if (shards := math.ceil(episodes / experiment.run.shard_episodes)) < hosts:
            yield f"Only {shards} of {hosts} hosts collect. Raise Rounds.tasks, or lower Run.shard_episodes."


def _architecture(settings: Model, tokenizer: Tokenizer) -> Architecture:
    """Qwen3's shapes are known, so planning for it needs no hub."""
    if (source := settings.pretrained) is None:
        return architecture(settings, tokenizer)
    return preset(HUB_PRESETS[source]) if source in HUB_PRESETS else hub.read_architecture(hub.locate(source))


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _compile(lowered: jax.stages.Lowered, argument_bytes: int) -> Compiled:
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        needed = re.search(r"(Used |HLO temporaries \()([\d.]+)([GT])", str(error))
        if not needed or "hbm" not in str(error).lower():
            raise
        size = int(float(needed[2]) * 2 ** {"G": 30, "T": 40}[needed[3]])
        return Compiled(None, size - argument_bytes if needed[1] == "Used " else size, found_room=False)
    sizes: Any = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    total = held + sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes
    return Compiled(Program(compiled.as_text() or ""), total - argument_bytes)
