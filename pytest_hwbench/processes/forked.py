"""A factory's launch, or the probes', which a fork server starts."""

import os
from contextlib import ExitStack

from pytest_hwbench.debug import log
from pytest_hwbench.processes.servers import ForkServer
from pytest_hwbench.processes.workers import WorkerError, Workers, how_it_ended
from pytest_hwbench.worker.protocol import Exited, Job


class ForkedWorkers(Workers):
    """Ranks whose number is known, and which work until they are ended."""

    def __init__(self, server: ForkServer, job: Job, name: str) -> None:
        server.wait_until_ready()  # Its imports read the files that a launch makes anew.
        with ExitStack() as stack, ExitStack() as theirs:
            job = stack.enter_context(server.files.launch(job))
            super().__init__(job, name, stack)
            descriptors = [self._their_output, self._their_keeper]
            for local_rank in range(job.local_ranks):
                rank, descriptor = self._connect()
                rank.rank = self._first_rank + local_rank
                self._ranks.append(rank)
                descriptors.append(descriptor)
            for descriptor in descriptors:
                theirs.callback(os.close, descriptor)
            log.debug("forks %s: %s", name, job.to_json())
            server.fork(job, descriptors)
            self._resources = stack.pop_all()

    def _processes_to_pause(self) -> set[int]:
        """The keeper too, since it may be torchrun's agent."""
        return {self._tree.root, *self.pids} if self._tree else set()

    def _failure(self) -> WorkerError | None:
        if self._has_answered or not (self._errors or self._exit):
            return None
        # When a rank dies, the others complain of it before the keeper can report the death.
        self._drain(1.0 if len(self._ranks) > 1 and not self._exit else 0.05)
        living = self.pids
        gone = [rank for rank in self._ranks if rank.pid and rank.pid not in living]
        if gone and not self._exit:  # torchrun reports only other statuses.
            self._exit = Exited(rank=gone[0].rank or 0, code=0)
        if not self._exit:
            return self._reported_failure()
        code = self._exit.code
        early = " before its steps were over" if code is not None and code >= 0 else ""
        return self._error(f"{self._who([self._exit.rank])} {how_it_ended(code)}{early}", died=True)
