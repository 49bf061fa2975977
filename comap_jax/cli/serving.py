"""`comap serve`."""

import argparse
import functools
import os
import socket
import threading

from comap_jax.api import trained
from comap_jax.api.conversing import Conversations
from comap_jax.console import Console
from comap_jax.envs.shared import needs
from comap_jax.errors import UserError


def serve(arguments: argparse.Namespace) -> None:
    needs.packages("serve", "fastapi", "jsonschema", "openai", "uvicorn")
    import uvicorn

    from comap_jax.api import endpoint, guard

    host, key = arguments.host, os.environ.get("COMAP_API_KEY", "").strip()
    if not (source := arguments.source or arguments.workdir):
        raise UserError("Name a run or an export.")
    if not (key or endpoint.is_loopback(host)):
        raise UserError(f"Other machines could reach {host or 'every address'}. Set COMAP_API_KEY to a secret first.")
    if not (arguments.upstream is None or arguments.upstream.startswith(("http://", "https://"))):
        raise UserError("--upstream takes the base_url of your model, such as http://127.0.0.1:8001/v1.")
    upstream = guard.Upstream(arguments.upstream, passes_keys=not key) if arguments.upstream else None
    try:
        listener = socket.create_server(
            (host, arguments.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {arguments.port} of {host}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    conversations = Conversations(trained.load(source, arguments.round, arguments.set))
    # A game may think for minutes between two requests, and a connection that closes meanwhile can lose one.
    config = uvicorn.Config(
        endpoint.application(conversations, key, upstream), log_level="warning", timeout_keep_alive=600
    )
    server, dispatcher = uvicorn.Server(config), conversations.dispatcher
    threading.Thread(target=functools.partial(server.run, [listener]), daemon=True).start()
    address = f"[{host}]" if ":" in host else host
    served = "a guard" if upstream else "agent and world_model"
    Console().say(f"Serving {served} at http://{address}:{listener.getsockname()[1]}/v1")
    dispatcher.run()
