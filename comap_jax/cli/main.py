"""Parses the command line. The heavy imports wait until a command runs, so that --help is quick."""

import argparse
import sys
from collections.abc import Callable, Sequence

import comap_jax
from comap_jax.errors import UserError


def _at_least(floor: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < floor:
            raise argparse.ArgumentTypeError(f"must be at least {floor}")
        return int(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="comap", description=comap_jax.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"comap_jax {comap_jax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, workdir: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument(
            "--config",
            action="append",
            default=[],
            metavar="NAME|FILE",
            help="a packaged config or a gin file; later ones win (default: the workdir's own, or quickstart)",
        )
        sub.add_argument(
            "--set", action="append", default=[], metavar="BINDING", help="a gin binding, such as 'Rounds.count = 5'"
        )
        sub.add_argument("--seed", type=_at_least(0), metavar="N", help="short for --set 'Run.seed = N'")
        sub.add_argument("--workdir", metavar="DIR", help=workdir)
        return sub

    own = "where the run lives; running again resumes it (default: runs/<configs>)"
    for sub in (
        command("train", "Warm up, then collect, train and evaluate for each round.", own),
        command("collect", "Collect the episodes that a run's next stage will train on.", own),
    ):
        sub.add_argument("--init-from", metavar="WORKDIR[:ROUND]", help="fork a round of another run as the warm-up")

    sub = command("eval", "Score a round of a run, or an untrained model, and print JSON.", "the run to evaluate")
    sub.add_argument("--round", metavar="N|best|latest", help="best is by the development split (default: latest)")
    sub.add_argument("--model", metavar="NAME|FOLDER", help="an untrained hub or local model, in place of a run")
    sub.add_argument("--split", help="dev, or any split of the environment (default: Env.test_split)")
    sub.add_argument("--tasks", type=_at_least(1), metavar="N", help="play only this many tasks")
    sub.add_argument("--shots", type=_at_least(0), default=0, metavar="N", help="demonstrations to put in the prompt")
    sub.add_argument("--save", metavar="DIR", help="also write the episodes to this new folder, as TFRecords")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        from comap_jax.cli import commands

        commands.COMMANDS[arguments.command](arguments)
    except UserError as error:
        print(f"comap: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("comap: interrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        return 130
    return 0
