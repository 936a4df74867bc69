"""Starting the service without a checkout."""

import os
import socket
import sys
from pathlib import Path
from typing import NoReturn

from lvqserve.errors import LvqError
from lvqserve.service.settings import PREFIX

SERVICE = "lvqserve.service.bento:service"


def launch(host: str, port: int, **settings: str | float | Path | None) -> NoReturn:
    """Become `bentoml serve`, so that signals reach it. Settings that are None keep their value."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise LvqError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    for name, value in settings.items():
        if value is not None:
            os.environ[PREFIX + name.upper()] = str(
                value.absolute() if isinstance(value, Path) else value
            )
    # In the package's own folder, no bentofile.yaml or module of the user's can get in the way.
    os.chdir(Path(__file__).parents[2])
    command = ["-m", "bentoml", "serve", SERVICE, "--host", str(address[0]), "--port", str(port)]
    os.execv(sys.executable, [sys.executable, *command])
