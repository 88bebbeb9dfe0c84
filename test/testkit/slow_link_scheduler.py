"""The real scheduler, whose few small experts are enough for it to run long prompts layer by layer. It logs those."""

import logging

from sgl_engram.model_executor import layer_by_layer
from sgl_engram.scheduler import process
from testkit.in_process import with_slow_link

LONG_STEP = "A step runs layer by layer."


def reported(method, message):
    def logged(*args):
        logging.getLogger("sgl_engram").warning(message)
        return method(*args)

    return logged


def serve(args, channel, rendezvous):
    layer_by_layer.LayerByLayer.run = reported(layer_by_layer.LayerByLayer.run, LONG_STEP)
    layer_by_layer._BUFFER_ALIGNMENT = 16  # a rank's share of the tiny model cannot lend 256 rows
    with with_slow_link():
        process.serve(args, channel, rendezvous)
