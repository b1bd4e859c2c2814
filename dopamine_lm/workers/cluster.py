"""Connects to a Ray cluster."""

import logging
import socket
from typing import Any
from urllib.parse import urlsplit

from dopamine_lm.errors import UserError, import_extra


def connect_to_ray(address: str) -> Any:
    """Returns the module `ray`."""
    ray = import_extra("ray", "ray")
    try:
        target = urlsplit(f"//{address}")
        if target.port:  # Ray would retry a mistyped address for many minutes
            socket.create_connection((target.hostname, target.port), timeout=30).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"Cannot connect to Ray at {address}: {error}") from None
    return ray
