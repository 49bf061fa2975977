"""A Java virtual machine that serves a benchmark's jar through Py4J, and ends when its Python process does."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comap_jax.envs.shared import needs

_FLAGS = (
    # Left alone, a JVM grows to a quarter of the host's memory, and collects garbage on every core.
    "-Xmx512m",
    "-XX:+UseSerialGC",
    "-XX:+ExitOnOutOfMemoryError",
    # The optimising compiler takes more CPU time than it gives back to calls this short.
    "-XX:TieredStopAtLevel=1",
)


def java() -> str:
    return needs.program("java", debian="default-jre-headless")


class Jvm:
    """It exits once its standard input closes, which the kernel sees to however this process ends."""

    def __init__(self, jar: str, flags: Sequence[str] = ()) -> None:
        from py4j.java_gateway import GatewayParameters, JavaGateway, find_jar_path

        classpath = os.pathsep.join((find_jar_path(), jar))
        server = ("py4j.GatewayServer", "--die-on-broken-pipe", "--enable-auth", "0")
        self._process = subprocess.Popen(
            [Path(java()).absolute(), *_FLAGS, *flags, "-classpath", classpath, *server],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # A jar looks for its data files beside it.
            cwd=Path(jar).parent,
            # Ctrl-C must leave it running while the run saves.
            process_group=0,
        )
        assert self._process.stdout
        port, token = (self._process.stdout.readline().strip() for _ in range(2))
        if not (port.isdigit() and token):
            self._kill()
            raise needs.Missing(
                f"{java()} did not start ({port or 'it printed no port'}). Check that `java -version` runs."
            )
        self._gateway = JavaGateway(gateway_parameters=GatewayParameters(port=int(port), auth_token=token))
        #: The root of its packages, as in `classes.java.util.Random()`.
        self.classes: Any = self._gateway.jvm
        # The games print as they play, and would block on a pipe that nobody reads.
        io = self.classes.java.io
        self.classes.System.setOut(io.PrintStream(io.FileOutputStream(os.devnull)))

    def alive(self) -> bool:
        """One that is found dead is closed."""
        if dead := self._process.poll() is not None:
            self.close()
        return not dead

    def close(self) -> None:
        # Otherwise each proxy, as it is collected, dials a port that is no longer ours.
        self._gateway._gateway_client.is_connected = False
        self._gateway.close()
        self._kill()

    def _kill(self) -> None:
        with self._process:
            self._process.kill()


def assign(owner: Any, field: str, value: Any) -> None:
    """Sets a Scala `var`."""
    getattr(owner, f"{field}_$eq")(value)
