"""Made-up episodes of a stated size, which stand in for a round's when nothing has been played."""

import dataclasses
import itertools
import random

from comap_jax.data.episode import Episode, Step, Text
from comap_jax.data.packing import pack
from comap_jax.data.prompts import Prompts
from comap_jax.data.rows import Batch
from comap_jax.envs.protocol import told
from comap_jax.experiment.settings import Experiment
from comap_jax.models.vocabulary import train_tokenizer
from comap_jax.objectives import advantages
from comap_jax.objectives.objective import Objective

_CHAT_TEMPLATE = (
    "{% for m in messages %}#{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}#assistant\n think\n think\n{% endif %}"
)
_BATCHES = 8
REFLECTION_SHARE = 0.25


@dataclasses.dataclass(frozen=True)
class Workload:
    """An episode's steps, and its messages' tokens. The defaults are about those of a learner in ALFWorld."""

    steps: int = 16
    opening: int = 96
    action: int = 10
    observation: int = 32


def stand_in_prompts(experiment: Experiment, workload: Workload) -> Prompts:
    """The experiment's prompts, at a token for each word, and with instructions as long as an opening."""
    tokenizer = train_tokenizer([*experiment.prompting.phrases("").values(), "system\nuser\nassistant\n think"])
    tokenizer.wrapped.chat_template = _CHAT_TEMPLATE
    return Prompts(experiment.prompting, type(tokenizer)(tokenizer.wrapped), told(" think" * workload.opening))


def _episode(prompts: Prompts, workload: Workload, rng: random.Random) -> Episode:
    """Every draft is predicted, and every prediction is a little wrong, so that no branch is shared."""
    settings = prompts.settings

    def message(mean: int, limit: int) -> Text:
        ids = tuple(rng.choices(range(256), k=min(limit, rng.randint(-(-mean // 2), mean * 3 // 2))))
        return Text("", ids, (-1.0,) * len(ids))

    def step() -> Step:
        draft = message(workload.action, settings.draft_tokens)
        observation = message(workload.observation, prompts.observation_limit)
        prediction = message(workload.observation, settings.prediction_tokens)
        kept = Step(draft, draft, prediction, observation=observation, action_prediction=prediction)
        kept = dataclasses.replace(kept, draft_outcome=observation, revise_label=0.0)
        if rng.random() > REFLECTION_SHARE:
            return kept
        refined = message(workload.action, settings.refined_tokens)
        return dataclasses.replace(
            kept, action=refined, refined=refined, target=refined, expert=refined, revise_label=1.0, state_gated=True
        )

    steps = tuple(step() for _ in range(rng.randint(-(-workload.steps // 2), workload.steps * 3 // 2)))
    return Episode("", message(workload.opening, prompts.room // 2), steps, success=True, temperature=1.0)


def batches(
    experiment: Experiment, objective: Objective, workload: Workload, prompts: Prompts, row_shards: int
) -> tuple[list[Batch], float]:
    """A few batches from the real packer, and the mean number of decisions in one."""
    rng, decisions = random.Random(0), []

    def examples() -> list:
        episode = _episode(prompts, workload, rng)
        own = list(advantages.decisions(episode, [1.0] * len(episode.steps), prompts, experiment.advantages, rng))
        decisions.append(len(own))
        return list(map(objective.examples, own))

    endless = pack(iter(examples, None), objective.layout, experiment.packing, row_shards)
    return list(itertools.islice(endless, _BATCHES)), sum(decisions) / _BATCHES
