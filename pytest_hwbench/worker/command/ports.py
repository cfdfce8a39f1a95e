"""Giving a launch its own port wherever it asks for a fixed one, so that two can run at once.

Every launcher and every `init_process_group` meets through torch's TCPStore, mostly on 29500.
"""

import os
import socket
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import torch

from pytest_hwbench.worker.protocol import Job, free_port

_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers")


def keep_apart(job: Job) -> None:
    if job.rendezvous or not torch.distributed.is_available():
        return  # Several nodes have been given a free port, and share no files to agree on another.
    store_class: Any = torch.distributed.TCPStore  # type: ignore[attr-defined]
    create = store_class.__init__
    we_start_ranks = bool(job.command and job.command.starts_ranks)

    @wraps(create)
    def create_apart(store: Any, *arguments: Any, **keywords: Any) -> None:
        named = dict(zip(_PARAMETERS, arguments, strict=False)) | keywords
        if len(arguments) > len(_PARAMETERS) or named.get("master_listen_fd") is not None:
            create(store, *arguments, **keywords)
        else:
            named["port"] = named["port"] and _own_port(job, named["port"], free_port())
            if job.runs_alone:
                named["wait_for_workers"] = False
            is_local = named["host_name"] in ("127.0.0.1", "localhost")
            if we_start_ranks and named.get("is_master") and is_local:
                # By itself, the store would listen on every interface.
                with suppress(OSError):  # A second store on the port shares the first one's server.
                    listener = socket.create_server(("127.0.0.1", named["port"]))
                    named["port"] = listener.getsockname()[1]
                    named["master_listen_fd"] = listener.detach()
            create(store, **named)
        _own_port(job, store.port, store.port)  # Its peers may be told the port that it got.

    store_class.__init__ = create_apart


def _own_port(job: Job, asked: int, offered: int) -> int:
    """The first process to ask settles it for all, since a link is made only once."""
    link = Path(job.folder, f"port-{asked}")
    with suppress(FileExistsError):
        link.symlink_to(str(offered))
    return int(os.fspath(link.readlink()))
