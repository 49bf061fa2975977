"""Executes a notebook's cells in a new process, with other values for its parameters."""

import json

from tests.cli.running import comap
from tests.manual import ROOT

SHORT = [
    "Warmup.demonstrations = 6",
    "Warmup.reflection_episodes = 2",
    "Warmup.replay = 1",
    "Run.log_steps = 1",
    "Rounds.steps = 1",
    "Rounds.tasks = 1",
    "Rounds.group_size = 2",
    "Rounds.replay = 1",
    "Env.max_steps = 3",
    "Batching.slots = 2",
    "Evaluation.dev_tasks = 1",
    "Evaluation.test_tasks = 2",
    "Evaluation.audit_episodes = 1",
    "Packing.batch_decisions = 6",
]
SMALL_LORA = [
    *SHORT,
    "Rounds.count = 1",
    "Rounds.steps = 3",
    "Rounds.tasks = 4",
    "Rounds.reflect_every = 1",
    "Rounds.learning_rate = 3e-2",
    "Prompting.prediction_tokens = 8",
    "Prompting.context_length = 384",
    "Packing.row_length = 384",
]


def sources(name, **parameters):
    """Each code cell's source, with the parameters after their defaults."""
    overrides = "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
    cells = json.loads((ROOT / "notebooks" / f"{name}.ipynb").read_text())["cells"]
    code = (cell for cell in cells if cell["cell_type"] == "code")
    return ["".join(cell["source"]) + overrides * ("parameters" in cell["metadata"].get("tags", ())) for cell in code]


def execute(name, workdir, **parameters):
    """What it prints, and then how many figures it drew."""
    script = "\n".join([*sources(name, WORKDIR=str(workdir), **parameters), "print(len(plt.get_fignums()))"])
    return comap(script=script, environment={"MPLBACKEND": "agg"})
