"""A prefill and a decode server inside the test's process, joined over loopback."""

import itertools
import time
from dataclasses import replace
from unittest import mock

from sgl_engram.disaggregation import setup
from sgl_engram.protocol.listening import listen
from sgl_engram.protocol.messages import (
    BootstrapRoom,
    Control,
    Generate,
    LogprobParams,
    SamplingParams,
    SetWeightVersion,
)
from testkit.in_process import InProcess

_ROOMS = itertools.count()


class Half(InProcess):
    """It also plays its own front, as the channel behind `handoffs`."""

    def __init__(self, mode, **flags):
        super().__init__(disaggregation_mode=mode, **{"dtype": "float32", "page_size": 8} | flags)
        self.inbox, self.send = [], self.replies
        listener = listen("127.0.0.1", 0)
        self.port = listener.getsockname()[1]
        with mock.patch.object(setup, "listen", return_value=listener):
            self.handoffs, *copiers = setup.disaggregate(self.args, self.config, self.runner, self)
        if mode == "decode":
            listener.close()
        self.loop = self.assembly.event_loop(self.handoffs.send, *copiers)
        self._epochs = itertools.count(1)

    def receive(self, _timeout):
        messages, self.inbox = self.inbox, []
        return messages

    def wake(self):
        pass

    def accept(self, request):
        self.inbox.append(request)
        return self.replies.expect(request.id)

    def turn(self):
        for message in self.handoffs.receive(0):
            self.scheduler.handle(message)
        self.step()

    def command(self, command):
        """Without a step. Returns the reply."""
        self.inbox.append(Control(0, command))
        for message in self.handoffs.receive(0):
            self.scheduler.handle(message)
        return self.replies.control

    def update(self, folder, version="default"):
        """As the front does it, once the server is paused or drained."""
        self.runner.updater.from_disk(str(folder))
        self.command(SetWeightVersion(version, next(self._epochs)))

    def impatient(self, **timeouts):
        """A context in which new deadlines are these."""
        own = self.handoffs._own
        flags = {f"disaggregation_{name}_timeout": seconds for name, seconds in timeouts.items()}
        return mock.patch.object(self.handoffs, "_own", replace(own, args=replace(own.args, **flags)))


def request_for(prefill, ids, max_new_tokens, prompt_start=None, routing_start=None, images=(), **sampling):
    number, params = next(_ROOMS), SamplingParams(max_new_tokens, **{"temperature": 0.0} | sampling)
    room = BootstrapRoom(number, "127.0.0.1", prefill.port)
    return Generate(
        number, list(ids), params, LogprobParams(prompt_start), routing_start, images=list(images), room=room
    )


def turn_until(done, *halves):
    deadline = time.monotonic() + 120
    while not done():
        assert time.monotonic() < deadline, "the halves did not finish"
        for half in halves:
            half.turn()
        time.sleep(0.001)


def hand_off(prefill, decode, *requests):
    """The decode server's replies, once both halves of all the requests have ended."""
    stubs, replies = ([half.accept(request) for request in requests] for half in (prefill, decode))
    turn_until(lambda: all(reply.finish for reply in stubs + replies), prefill, decode)
    return replies
