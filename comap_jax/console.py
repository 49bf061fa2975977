"""What a run shows while it works. It goes to standard error, which leaves standard output for results."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import rich.box
import rich.console
import rich.progress
import rich.table

_LINE_SECONDS = 30.0
_HEADINGS = ("real steps", "dev", "test", "draft only", "revised", "exact match", "Delta-F1")
_OF_LOGS = ("exact_match", "token_f1", "losses_foreseen", "errors_foreseen", "false_alarms")
_OF_A_STEP = {
    "reward": "reward {:.2f}",
    "advantage_share": "groups with an advantage {:.0%}",
    "invalid_rate": "invalid {:.0%}",
    "entropy": "entropy {:.2f}",
    "kl": "KL {:.4f}",
    "world_model_loss": "world model's loss {:.2f}",
    "step_seconds": "{:.1f} s",
}


def scored_apart(result: dict[str, Any]) -> dict[str, float]:
    """A round's success on each benchmark of a mix, and on each other test split."""
    parts = (result["by_type"] if result.get("mix") else {}) | result.get("other_splits", {})
    return {name: scores["success_rate"] for name, scores in parts.items()}


class Console:
    def __init__(self, quiet: bool = False) -> None:
        self._console = rich.console.Console(stderr=True, quiet=quiet, markup=False, highlight=False)

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    @contextlib.contextmanager
    def progress(self, title: str, total: int, announce: bool = True) -> Iterator[Callable[..., None]]:
        """A bar, or an occasional line in a log file. Yields `advance(amount=1, note=None)`."""
        columns = (*rich.progress.Progress.get_default_columns(), rich.progress.TextColumn("{task.fields[note]}"))
        live = self._console.is_terminal or self._console.is_jupyter
        bar = rich.progress.Progress(
            *columns, console=self._console, transient=True, disable=not live, refresh_per_second=2
        )
        bar.add_task(title, total=total, note="")
        task, began = bar.tasks[0], time.monotonic()
        last_line = began

        def advance(amount: int = 1, note: str | None = None) -> None:
            nonlocal last_line
            bar.update(task.id, advance=amount, note=note or task.fields["note"])
            if not live and time.monotonic() - last_line > _LINE_SECONDS:
                self.say(f"{title}: {task.percentage:.0f}% {task.fields['note']}")
                last_line = time.monotonic()

        with bar if live else contextlib.nullcontext():
            yield advance
        if announce:
            self.say(f"{title}: done in {time.monotonic() - began:.0f} s {task.fields['note']}")

    def clipped(self, count: float, tokens: int) -> None:
        if count:
            lost = f"{count:.0f} observations lost their middle, to fit in {tokens} tokens."
            self.say(f"{lost} Prompting.context_length sets that.")

    def step(self, number: int, total: int, figures: Mapping[str, float | None]) -> None:
        shown = (form.format(figures[name]) for name, form in _OF_A_STEP.items() if figures[name] is not None)
        self.say(f"step {number}/{total}: {', '.join(shown)}")

    def results(self, rounds: Sequence[dict[str, Any]], warnings: Sequence[str] = ()) -> None:
        if "by_tool" in rounds[-1]:
            return self._by_tool({"all": rounds[-1]} | rounds[-1]["by_tool"])
        rows = (
            (
                str(result.get("real_steps", "")),
                *(f"{rate:.1%}" for rate in (result["dev"]["success_rate"], result["success_rate"])),
                f"{result.get('without_reflection', result)['success_rate']:.1%}" if "by_type" in result else "",
                *(f"{rate:.1%}" for rate in (result["revision_rate"], result["world_model"]["exact_match"])),
                f"{result['world_model']['delta_f1']:.3f}",
            )
            for result in rounds
        )
        self._by_round(rounds, _HEADINGS, rows)
        apart = list(map(scored_apart, rounds))
        if parts := list(apart[-1]):
            self._by_round(rounds, parts, ([f"{own[it]:.1%}" if it in own else "" for it in parts] for own in apart))
        for warning in warnings:
            self.say(f"Warning: {warning}")

    def _by_tool(self, tools: Mapping[str, Any]) -> None:
        rows = []
        for (tool, own), by in itertools.product(tools.items(), ("world_model", "commonest", "nearest")):
            shares = ("" if own[by][name] is None else f"{own[by][name]:.1%}" for name in _OF_LOGS)
            rows.append(
                (tool, str(own[by]["calls"]), "model", *shares) if by == "world_model" else ("", "", by, *shares)
            )
        self._table(("tool", "calls", "by", *(name.replace("_", "\n") for name in _OF_LOGS)), rows)

    def _by_round(self, rounds: Sequence[Any], headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        names = (str(it["round"] or ("warm-up" if it.get("step", 1) else "start")) for it in rounds)
        self._table(("round", *headings), ((name, *row) for name, row in zip(names, rows, strict=True)))

    def _table(self, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, collapse_padding=True)
        for heading in headings:
            table.add_column(heading, justify="right", overflow="fold")
        for row in rows:
            table.add_row(*row)
        self._console.print(table)
