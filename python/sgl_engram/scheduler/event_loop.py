"""The loop that owns the step. Every rank runs it, and all of them see the same messages in the same round."""

import gc
from dataclasses import dataclass
from typing import NoReturn

from torch.profiler import record_function

from sgl_engram.disaggregation.pool_copies import Exporter, Importer
from sgl_engram.model_executor.runner import Runner
from sgl_engram.protocol.messages import Control, MaintenanceCommand
from sgl_engram.scheduler.grammar_queue import GrammarQueue
from sgl_engram.scheduler.maintenance import Maintenance
from sgl_engram.scheduler.ranks import Ranks
from sgl_engram.scheduler.scheduler import Scheduler


@dataclass
class EventLoop:
    scheduler: Scheduler
    runner: Runner
    ranks: Ranks
    importer: Importer | None = None  # on a decode server
    exporter: Exporter | None = None  # on a prefill server
    _decoded = False  # any data-parallel group, in the last step

    def run(self, grammars: GrammarQueue, maintenance: Maintenance | None = None) -> NoReturn:
        gc.freeze()  # a full collection would walk everything that loading made, in the middle of a step
        while True:
            self.run_round(grammars, maintenance)

    def run_round(self, grammars: GrammarQueue, maintenance: Maintenance | None) -> None:
        scheduler = self.scheduler
        for message, guide in grammars.sift(self.ranks.receive(scheduler.busy or grammars.busy)):
            if maintenance and isinstance(message, Control) and isinstance(message.command, MaintenanceCommand):
                scheduler.collect()
                self.ranks.send(maintenance.answer(message.id, message.command, scheduler.load()))
            else:
                scheduler.handle(message, guide)
        stepped = self.step(maintenance)
        if maintenance:
            maintenance.end_round(stepped)

    def step(self, maintenance: Maintenance | None = None) -> bool:
        """Queue the next step, then collect the one before it while the device works. False if there was none."""
        scheduler, runner, importer, exporter = self.scheduler, self.runner, self.importer, self.exporter
        scheduler.begin_step()
        batch = scheduler.next_batch(self._decoded)
        arrivals = scheduler.admit_prefilled() if importer else []
        copies = importer.plan(arrivals) if importer else exporter.plan(batch.prefills) if exporter else []
        shape, copies = self.ranks.agree(batch, copies, scheduler.busy)
        self._decoded = shape.decoding
        pending = None
        if shape.rows:
            if maintenance:
                maintenance.begin_step(shape.rows[0])
            with record_function(f"step decode x{len(batch.decodes)} prefill x{len(batch.prefills)}"):
                output = runner.forward(batch, shape)
                if batch.needs_masks:
                    scheduler.collect()
                pending = runner.sample(output)
        elif not copies:
            scheduler.rest()
        if exporter:
            exporter.export(copies)
        if importer and copies:
            scheduler.take([span for span, _ in arrivals], importer.load(copies, arrivals))
        scheduler.advance(pending if batch else None)
        if pending and not self.ranks.relays_outputs:
            pending.wait_until_nearly_done()  # so that requests that arrive meanwhile can join the very next step
        return pending is not None

    def drain(self) -> None:
        while self.scheduler.busy or self.ranks.any_group_busy:
            self.step()
