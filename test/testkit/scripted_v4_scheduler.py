"""The real scheduler, for V4's golden prompts. A request's seed says how many drafts of each block are right."""

from sgl_engram.scheduler import process
from sgl_engram.scheduler.assembly import Assembly
from testkit.scripted_drafts import right_for, scripted
from testkit.tiny_v4 import V4_GOLDENS

_BY_PROMPT = {tuple(golden.input_ids): golden for golden in V4_GOLDENS.values()}


def _guess(req, position):
    golden = _BY_PROMPT.get(tuple(req.tokens[: req.prompt_len]))  # the warm-up's prompts are not there
    return right_for(golden, req.sampling.seed)(req, position) if golden else []


def serve(args, channel, rendezvous):
    event_loop = Assembly.event_loop

    def with_scripted_drafts(*args, **kwargs):
        loop = event_loop(*args, **kwargs)
        scripted(loop, _guess).start()
        return loop

    Assembly.event_loop = with_scripted_drafts
    process.serve(args, channel, rendezvous)
