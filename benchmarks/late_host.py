"""Runs `smoke` on two hosts, of which the second samples its round for longer, and keeps the outcome.

python -m benchmarks.late_host [SECONDS]
"""

import json
import pathlib
import socket
import subprocess
import sys
import tempfile
import time

from benchmarks.machine import keep

LATE = """
import sys, time
from comap_jax.cli.main import main
from comap_jax.run import loop
from comap_jax.sampling.sampler import Sampler

collect, advance, delays = loop.collect, Sampler.advance, []

def collect_late(run, step, *rest, **options):
    delays[:] = [float(sys.argv[1])] * (step.split == "round_1")
    return collect(run, step, *rest, **options)

def advance_late(sampler):
    time.sleep(delays.pop() if delays else 0)
    return advance(sampler)

loop.collect, Sampler.advance = collect_late, advance_late
sys.exit(main(sys.argv[2:]))
"""


def main() -> None:
    seconds, began = float(sys.argv[1]) if sys.argv[1:] else 300.0, time.monotonic()
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as workdir:
        # The round has 16 episodes, so each host collects one shard.
        job = ["train", "--config", "smoke", "--set", "Run.shard_episodes = 8", "--workdir", workdir, "--distributed"]
        hosts = [
            subprocess.Popen([sys.executable, "-c", LATE, str(delay), *job, f"{address},2,{rank}"], stdout=sys.stderr)
            for rank, delay in enumerate((0, seconds))
        ]
        if any(statuses := [host.wait() for host in hosts]):
            sys.exit(f"The hosts exited with {statuses}.")
        records = map(json.loads, pathlib.Path(workdir, "metrics.jsonl").read_text().splitlines())
        shards = [record for record in records if (record["event"], record["stage"]) == ("collect", "round_1")]
        rounds = json.loads(pathlib.Path(workdir, "summary.json").read_text())["rounds"]
    figures = {"sampling_seconds_by_host": [round(shard["sampling_seconds"], 1) for shard in shards]}
    figures |= {"exit_statuses": statuses, "rounds_finished": [entry["round"] for entry in rounds]}
    keep("late_host", figures | {"seconds": round(time.monotonic() - began)})


if __name__ == "__main__":
    main()
