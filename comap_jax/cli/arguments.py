"""The command line. It imports nothing heavy, so that --help is quick."""

import argparse
from collections.abc import Callable

import comap_jax


def _at_least(floor: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < floor:
            raise argparse.ArgumentTypeError(f"must be at least {floor}")
        return int(text)

    return number


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="comap", description=comap_jax.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"comap_jax {comap_jax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def bare(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    def command(name: str, summary: str, workdir: str, seeded: bool = True) -> argparse.ArgumentParser:
        sub = bare(name, summary)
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
        if seeded:
            sub.add_argument("--seed", type=_at_least(0), metavar="N", help="short for --set 'Run.seed = N'")
        sub.add_argument("--workdir", metavar="DIR", help=workdir)
        return sub

    own = "where the run lives; running again resumes it (default: runs/<configs>)"
    train = command("train", "Play episodes and learn from them, step by step.", own)
    train.add_argument("--logs", metavar="FILE", help="train a world model on an agent's conversations, with no game")
    collect = command("collect", "Collect the episodes that a run's next step will train on.", own)
    selfcheck = command(
        "selfcheck", "Try the environment, the kernel, the weights, the storage and a restore.", "a run's place"
    )
    score = command("eval", "Score a run, an export or an untrained model, and print JSON.", "the run or the export")
    for sub in (train, collect, selfcheck):
        sub.add_argument("--init-from", metavar="WORKDIR[:ROUND]", help="fork a round of another run as the warm-up")
    for sub in (train, collect, selfcheck, score):
        sub.add_argument(
            "--distributed",
            nargs="?",
            const="auto",
            metavar="HOST:PORT,COUNT,RANK",
            help="run as one of several hosts; a TPU pod needs no value",
        )

    sub = score
    sub.add_argument("--round", metavar="N|best|latest", help="best is by the development split (default: latest)")
    sub.add_argument("--model", metavar="NAME|FOLDER", help="an untrained hub or local model, in place of a run")
    sub.add_argument("--upstream", metavar="URL", help="the base_url of a --model to play with the run's world model")
    sub.add_argument("--split", help="held_out (or dev), or any split of the environment (default: Env.test_split)")
    sub.add_argument("--tasks", type=_at_least(1), metavar="N", help="play only this many tasks")
    sub.add_argument("--shots", type=_at_least(0), default=0, metavar="N", help="demonstrations to put in the prompt")
    sub.add_argument("--save", metavar="DIR", help="also write the scores and episodes to this new folder")

    ablate = command(
        "ablate", "Train variants of an experiment over seeds, and table them.", "default: runs/ablate-<configs>", False
    )
    ablate.add_argument(
        "--variants",
        nargs="+",
        action="extend",
        metavar="NAME|FILE",
        help="overlays to compare with the full method; join several with +, or say methods (default: every ablation)",
    )
    ablate.add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="BINDING",
        help="values to try, as in 'Rounds.learning_rate = [1e-3, 3e-4]'; several give every combination",
    )
    ablate.add_argument(
        "--seeds", "--seed", nargs="+", action="extend", type=_at_least(0), metavar="N", help="default: the config's"
    )
    ablate.add_argument(
        "--runs", nargs="+", action="extend", default=[], metavar="[NAME=]DIR", help="finished runs to table as well"
    )
    report = bare("report", "Write one HTML page about runs, or about an ablation.")
    report.add_argument("runs", nargs="*", metavar="[NAME=]DIR", help="the first is the reference; a name groups seeds")
    report.add_argument("--workdir", metavar="DIR", help="the same as naming it")
    report.add_argument("--output", metavar="FILE", help="default: report.html in the one folder named")
    report.add_argument("--episodes", type=_at_least(0), metavar="N", help="test episodes to show (default: 24)")
    for sub in (ablate, report):
        sub.add_argument("--round", metavar="N|best|latest", default="latest", help="best is by the development split")

    sub = command(
        "plan", "Compile for a TPU slice, without one, and say whether it fits.", "a run whose config to plan"
    )
    sub.add_argument("--topology", required=True, metavar="SLICE", help="such as v5e-16, v6e-8, v4-32 or v5p-8")
    sub.add_argument("--slices", type=_at_least(1), default=1, metavar="N", help="how many such slices")
    sub.add_argument(
        "--episode",
        type=_at_least(1),
        nargs=4,
        default=(),
        metavar=("STEPS", "OPENING", "ACTION", "OBSERVATION"),
        help="a typical episode's steps and its messages' tokens, for the estimates (default: 16 96 10 32)",
    )
    sub.add_argument("--json", action="store_true", help="print JSON")

    export = bare("export", "Write a round's policy and world model as Hugging Face folders.")
    export.add_argument("--output", required=True, metavar="DIR", help="a new folder")
    export.add_argument("--merge", action="store_true", help="merge LoRA into the weights, in place of PEFT adapters")
    export.add_argument("--overwrite", action="store_true", help="replace an earlier export there")
    play = bare("play", "Watch a trained agent step by step, or play against its world model.")
    play.add_argument("--task", metavar="ID", help="default: the first test task")
    play.add_argument("--manual", action="store_true", help="type actions, and see each prediction beside the outcome")
    serve = bare("serve", "Answer OpenAI chat requests with a trained agent and its world model.")
    serve.add_argument("--host", default="127.0.0.1", help="any but loopback needs a key in COMAP_API_KEY")
    serve.add_argument("--port", type=_at_least(0), default=8000, metavar="N", help="0 takes any (default: 8000)")
    serve.add_argument("--upstream", metavar="URL", help="guard the model at this base_url with the run's world model")
    for sub in (export, play, serve):
        sub.add_argument("source", nargs="?", metavar="DIR", help="a run, or an export")
        sub.add_argument("--workdir", metavar="DIR", help="the same as naming it")
        sub.add_argument("--round", metavar="N|best|latest", help="default: latest")
        sub.add_argument("--set", action="append", default=[], metavar="BINDING", help="a gin binding")
    bare("doctor", "Show the devices, versions, extras and benchmark data that are here.")
    bare("configs", "List the packaged configs.")
    _add_data(bare("data", "Get a benchmark's data, look into episodes, and convert conversations."))
    return parser


def _add_data(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    fetch = actions.add_parser("fetch", help="Download a benchmark's data from its source, and print its folder.")
    fetch.add_argument("name", help="the benchmark, such as alfworld")
    fetch.add_argument("--to", metavar="DIR", help="default: where the benchmark looks for it")
    fetch.add_argument("--source", metavar="URL", help="a mirror of the official source")
    stats = actions.add_parser("stats", help="Count the episodes of a run, or of a file of conversations.")
    stats.add_argument("source", metavar="DIR|FILE")
    show = actions.add_parser("show", help="Print an episode of a run.")
    show.add_argument("--index", type=_at_least(0), default=0, metavar="N", help="which one, from 0")
    show.add_argument("--failed", action="store_true", help="count only the episodes that were not solved")
    show.add_argument("--revised", action="store_true", help="only those in which a draft was revised")
    show.add_argument("--mispredicted", action="store_true", help="only those with a wrong prediction")
    export = actions.add_parser("export", help="Write a run's episodes as JSON Lines of messages.")
    for sub, default in ((show, "the latest test"), (export, "all that were trained on")):
        sub.add_argument("source", metavar="DIR")
        sub.add_argument("--split", help=f"such as imitation or round_1 (default: {default})")
    imports = actions.add_parser("import", help="Check OpenAI or ShareGPT conversations, and write them as JSON Lines.")
    imports.add_argument("source", metavar="FILE")
    imports.add_argument("--config", action="append", default=[], help="check the wording against its environment")
    imports.add_argument("--set", action="append", default=[], metavar="BINDING", help="a gin binding")
    for sub in (export, imports):
        sub.add_argument("--output", metavar="FILE", help="a new file (default: standard output)")
