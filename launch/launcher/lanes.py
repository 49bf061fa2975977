"""Shares a stage's runs among slices.

A lane is one slice that takes its runs in turn, so a sweep queues once for each slice and keeps to its cap.
Shares are fixed, so a command that takes over never puts a run on a second slice. `train` is one lane with one run.
"""

import os
import shutil
import signal
import sys
import threading
from concurrent import futures

from launcher.cloud import Failure, Mistake
from launcher.options import Options
from launcher.slices import Slice
from launcher.stage import Stage
from launcher.supervisor import Outcome, Supervisor
from launcher.workers import Workers, command


def slices_of(options: Options) -> list[Slice]:
    if options.verb != "sweep":
        return [Slice(options)]
    count = min(len(options.runs), options.max_slices // options.slices)
    return [Slice(options, f"{options.name}-{lane}") for lane in range(count)]


def check_free(slice: Slice) -> None:
    """A supervisor takes over a slice that has its name, and deletes it in the end. So it must be ours."""
    it, advice = slice.options, "or choose another name."
    if not slice.exists():
        return
    if (slice.accelerator, len(slice.nodes)) != (it.accelerator, it.slices):
        raise Mistake(f"{slice.name} exists as {len(slice.nodes)} x {slice.accelerator}. Delete it, {advice}")
    busy = Workers(slice).busy_with() if slice.state == "ACTIVE" else ""
    if busy and (it.verb == "eval" or not f"{busy}/".startswith(f"{it.workdir}/")):
        raise Mistake(f"{slice.name} is busy with {busy}. Stop it, {advice}")


class Lanes:
    def __init__(self, options: Options, stage: Stage) -> None:
        self._options, self._stage, self._runs, self._slices = options, stage, options.runs, slices_of(options)
        self._outcomes: dict[int, Outcome] = {}
        self._ended: set[int] = set()
        self._table, self._tabling = "", threading.Lock()

    def oversee(self) -> int:
        """0 if every run finished, 2 after a user's mistake, and 1 otherwise."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._abandon)
        with futures.ThreadPoolExecutor(1 if self._options.dry_run else len(self._slices)) as pool:
            driven = [pool.submit(self._drive, lane) for lane in range(len(self._slices))]
            # A signal may land on a lane's thread, and its handler runs only when this one wakes.
            while futures.wait(driven, timeout=1).not_done:
                pass
        status = max(lane.result() for lane in driven)
        if self._options.dry_run:
            return status
        print(self._table, end="")
        outcomes = [self._outcomes.get(number, "unfinished") for number in range(len(self._runs))]
        for outcome, run in zip(outcomes, self._runs, strict=True):
            print(f"{outcome:12} {run.workdir}")
        return 2 if {"refused", "denied"} & set(outcomes) else status or int(set(outcomes) != {"finished"})

    def _drive(self, lane: int) -> int:
        slice, share = self._slices[lane], range(lane, len(self._runs), len(self._slices))
        supervisor = Supervisor(slice, self._stage)
        try:
            self._await_warm_up(slice, share[0])
            for number in share:
                slice.cloud.say(f"The run is {(workdir := self._runs[number].workdir)}.")
                outcome = self._outcomes[number] = supervisor.see_through(number)
                self._ended.add(number)
                if outcome != "finished":
                    slice.cloud.say(f"Leaving the run: {outcome}. Its logs are in {workdir}/.launch/.")
                if outcome == "replaced":
                    return 0
                if outcome != "finished" and slice.state == "ACTIVE":
                    Workers(slice).ask("stop")  # Lets the other workers save, and send their logs to the bucket.
                if outcome in ("stopped", "deleted", "denied"):
                    break
            if self._options.verb == "sweep" and slice.state == "ACTIVE":
                self._tabulate(slice)
            slice.delete()
        except Failure as failure:
            return failure.report()
        except Exception:
            slice.cloud.say("The supervisor broke down, and the slice is STILL BILLED. The same command takes over.")
            raise
        finally:
            self._ended.update(share)
        return 0

    def _await_warm_up(self, slice: Slice, number: int) -> None:
        """Queues for no slice while another lane trains the warm-up that this one's first run can take over."""
        leader = self._stage.leaders[number]
        if leader != number and slice.look_patiently() == "ABSENT":
            slice.cloud.say(f"Waiting for the warm-up of {(workdir := self._runs[leader].workdir)}.")
            while leader not in self._ended and not slice.cloud.has(f"{workdir}/summary.json"):
                slice.cloud.pause()

    def _tabulate(self, slice: Slice) -> None:
        """On a worker, which has comap and may use the bucket. The last lane to get here sees every run."""
        with self._tabling:
            if finished := [str(n) for n in range(len(self._runs)) if self._outcomes.get(n) == "finished"]:
                reply = Workers(slice).ssh(slice.nodes[0], "0", command("table", *finished), capture=True)
                self._table = reply.stdout
                if reply.returncode:
                    sys.stderr.write(reply.stderr)
                    slice.cloud.say(f"There is no table. `comap report {self._options.workdir}` tries again.")

    def _abandon(self, *_: object) -> None:
        say, name = self._options.cloud.say, self._slices[0].name
        try:
            shutil.rmtree(self._stage.folder, ignore_errors=True)
            say("No longer supervising. Training goes on, and the slices are STILL BILLED.")
            say(f"The same command takes over again, and `launch/tpu.sh delete {name}` gives a slice back.")
        finally:
            os._exit(130)  # An orderly exit would wait for the lanes.
