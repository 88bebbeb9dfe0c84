"""The loop that owns the step. Every rank runs it, and all of them see the same messages in the same round."""

import gc
from dataclasses import dataclass
from typing import NoReturn

from torch.profiler import record_function

from sgl_engram.disaggregation.pool_copies import Exporter, Importer
from sgl_engram.model_executor.runner import Runner
from sgl_engram.protocol.messages import Control, ControlReply, MaintenanceCommand
from sgl_engram.scheduler.grammar_queue import GrammarQueue
from sgl_engram.scheduler.maintenance import Maintenance
from sgl_engram.scheduler.rank_link import RankLink
from sgl_engram.scheduler.ranks import Ranks
from sgl_engram.scheduler.scheduler import Scheduler


@dataclass
class EventLoop:
    scheduler: Scheduler
    runner: Runner
    ranks: Ranks
    importer: Importer | None = None  # on a decode server
    exporter: Exporter | None = None  # on a prefill server
    _others_decoded = False  # other data-parallel groups, in the last step

    def run(self, link: RankLink, grammars: GrammarQueue, maintenance: Maintenance | None = None) -> NoReturn:
        scheduler = self.scheduler
        gc.freeze()  # a full collection would walk everything that loading made, in the middle of a step
        while True:
            for message, guide in grammars.sift(link.receive(scheduler.busy or grammars.busy)):
                if maintenance and isinstance(message, Control) and isinstance(message.command, MaintenanceCommand):
                    scheduler.collect()
                    error = maintenance.do(message.command)
                    link.send(ControlReply(message.id, scheduler.load(), error, unfit=maintenance.unfit))
                else:
                    scheduler.handle(message, guide)
            stepped = self.step()
            if maintenance:
                maintenance.end_round(stepped)

    def step(self) -> bool:
        """Queue the next step, then collect the one before it while the device works. False if there was none."""
        scheduler, runner = self.scheduler, self.runner
        scheduler.begin_step()
        if self.importer and (arrivals := scheduler.admit_prefilled()):
            scheduler.take([span for span, _ in arrivals], self.importer.load(arrivals))

        batch = scheduler.next_batch(self._others_decoded)
        shape = self.ranks.agree(batch)
        self._others_decoded = shape.decoding and not batch.decodes
        pending = None
        if shape.rows:
            with record_function(f"step decode x{len(batch.decodes)} prefill x{len(batch.prefills)}"):
                output = runner.forward(batch, shape)
                if batch.needs_masks:
                    scheduler.collect()
                pending = runner.sample(output)
            if self.exporter:
                self.exporter.export(batch.prefills)
        scheduler.advance(pending if batch else None)
        if pending:
            pending.wait_until_nearly_done()  # so that requests that arrive meanwhile can join the very next step
        return pending is not None

    def drain(self) -> None:
        while self.scheduler.busy:
            self.step()
