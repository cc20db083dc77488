"""Beam's worker modes and job service listen on every interface. This keeps them on loopback."""

from typing import Any


def keep_grpc_on_loopback() -> None:
    from grpc import _server

    bind = _server._Server.add_insecure_port

    def bind_locally(server: Any, address: str) -> Any:
        return bind(server, f"localhost:{address.rpartition(':')[2]}")

    _server._Server.add_insecure_port = bind_locally
