"""docs/reproduce.md has a command that loads for each figure."""

import re
import shlex

import pytest

from comap_jax.cli.arguments import build_parser
from comap_jax.experiment import configuration
from tests.manual import PAGES, ROOT, blocks

PAGE = ROOT / "docs/reproduce.md"
AGENTS = {"COMAP": "Comap", "ReAct": "React", "Imagine-and-Act": "Foresight", "RAP": "Mcts"}


def table(heading):
    section = PAGES[PAGE].partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in re.findall(r"^\| .*", section, re.M)][1:]


def parse(command, **blanks):
    return build_parser().parse_args(shlex.split(re.sub("|".join(blanks), lambda it: blanks[it[0]], command))[1:])


@pytest.mark.parametrize("column", table("Columns"), ids=lambda column: column[0])
def test_every_cells_command_loads(column):
    _, benchmark, scoring, *_ = column
    blanks = {"BENCHMARK": benchmark, "SCORING": scoring, "RUN": "gs://bucket/run", "URL": "http://127.0.0.1:1/v1"}
    (launch,) = blocks("", [PAGE])
    train = "comap train " + launch[launch.index("--workdir") :].replace("\\\n", "")
    (served,) = re.findall(r"`(--config endpoint .*?)`", PAGES[PAGE])
    commands, stored = dict(table("Rows")), {}
    for model in ("Qwen/Qwen3-4B", "Qwen/Qwen3-8B"):
        arguments = parse(train, MODEL=model, **blanks)
        experiment, stored[model] = configuration.load(arguments.config, arguments.set)
        experiment.check_trainable()
        assert (experiment.model.pretrained, experiment.rounds.count) == (model, 3)
    for model, method, *_ in table("The figures to expect"):
        command, local = commands[method], model.startswith("Qwen")
        command = command if local else f"{command.replace('--model MODEL', '')} {served}"
        arguments = parse(command, MODEL=f"Qwen/{model}" if local else model, **blanks)
        base = stored[f"Qwen/{model}"] if arguments.workdir else ""
        experiment, _ = configuration.load(arguments.config, arguments.set, base)
        assert (experiment.env.name, experiment.model.endpoint is None) == (benchmark, local)
        assert type(experiment.agent).__name__ == AGENTS[method.removesuffix(" with SFT")]
