"""A host cache whose copies end when the test says so, in any order."""

from concurrent.futures import Future
from types import SimpleNamespace

import torch

from sgl_engram.distributed.completions import Completions
from sgl_engram.mem_cache.host_pools import HostPools


class SlowCopies(HostPools):
    """A copy spoils its targets when it starts and reads its sources when it ends, so any use in between shows.

    The CPU runs a step at once. So what steps use is logged, and a load may not target what was used after its fence.
    `ends` is asked once a step about each copy in flight.
    """

    def __init__(self, pools, sizes, ends=lambda: True, memory=None, writes=True, completions=None):
        if memory is None:
            memory = torch.zeros(sizes.nbytes(pools.spec, pools.sizes.page_size), dtype=torch.uint8)
        super().__init__(pools, sizes, memory, writes, completions or Completions())
        self.ends, self.in_flight, self.started, self.used = ends, {}, [], []
        self._collected = 0  # the steps that used so many have ended
        self.writer = self.loader = SimpleNamespace(submit=self._submit)
        for name in ("save_window", "load_window"):
            setattr(pools, name, self._logging(getattr(pools, name)))

    def watch(self, runner):
        def sample(output):
            for span in output.spans:
                self.used += [("page", page) for page in span.run.allocation.pages]
            position = len(self.used)

            def wait():
                self._collected = position
                return output.wait()

            return SimpleNamespace(spans=output.spans, wait=wait, wait_until_nearly_done=lambda: None)

        runner.sample = sample

    def fence(self):
        return SimpleNamespace(synchronize=lambda: None, position=len(self.used))

    def ended(self, copies):
        for future in [future for future in self.in_flight if self.ends()]:
            self.finish(future)
        return super().ended(copies)

    def finish(self, future):
        future.set_result(self.in_flight.pop(future)())

    def _submit(self, copy, pages, windows, after, to_host):
        for kind, mirror, indices in (("page", self._pages, pages), ("window", self._windows, windows)):
            if to_host:
                mirror._host[indices.host] = 0x7F
                continue
            assert not {(kind, index) for index in indices.device} & set(
                self.used[max(after.position, self._collected) :]
            )
            for part in mirror._parts:
                part[indices.device] = 0x7F
        self.started.append(
            SimpleNamespace(to_host=to_host, pages=len(pages.host), windows=len(windows.host), after=after)
        )
        self.in_flight[future := Future()] = lambda: copy(pages, windows, after, to_host)
        return future

    def _logging(self, method):
        def logged(slot, edge, window):
            self.used.append(("window", window))
            method(slot, edge, window)

        return logged
