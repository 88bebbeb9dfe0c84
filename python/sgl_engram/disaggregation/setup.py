"""Making a server one half of a prefill/decode pair."""

import hashlib
import logging

import msgspec
import torch

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.disaggregation.decode import AllowedHosts, DecodeGate
from sgl_engram.disaggregation.link import Credentials
from sgl_engram.disaggregation.prefill import PrefillGate
from sgl_engram.disaggregation.runners import Exporter, Importer
from sgl_engram.disaggregation.transport import TcpTransport
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.model_executor.runner import Runner
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.listening import listen

logger = logging.getLogger(__name__)

_BACKLOG = 4096


def disaggregate(
    args: ServerArgs, config: ModelConfig, runner: ModelRunner, stepper: Runner, channel: Channel
) -> tuple[Runner, Channel]:
    """What the scheduler uses in place of `stepper` and `channel`."""
    decodes = args.disaggregation_mode == "decode"
    if runner.parallel.layout.rank:
        return Importer(runner, stepper, None) if decodes else stepper, channel
    own, transport = Credentials(args.disaggregation_secret or "", _identity(args, config, runner)), TcpTransport()
    if decodes:
        hosts = AllowedHosts(args.disaggregation_allowed_hosts or "")
        gate = DecodeGate(channel, runner.pools, config.vocab_size, own, transport, hosts)
        return Importer(runner, stepper, gate), gate
    listener = listen(args.host, args.disaggregation_bootstrap_port, _BACKLOG)
    logger.info("Decode servers are awaited on port %d.", listener.getsockname()[1])
    source = PrefillGate(channel, listener, own, transport, args.disaggregation_timeout)
    return Exporter(runner, source, transport.staging), source


def _identity(args: ServerArgs, config: ModelConfig, runner: ModelRunner) -> dict[str, str]:
    """Releases may share a config, so a few of the weights are part of a model's name."""
    sample = runner.model.embed(torch.arange(64, device=runner.pools.device))
    shape = msgspec.json.encode(msgspec.structs.replace(config.family, vision=None, drafts=0, draft_context=False))
    return {
        "model": hashlib.sha256(shape + sample.float().cpu().numpy().tobytes()).hexdigest()[:16],
        "--weight-version": args.weight_version,
        "--dtype": str(sample.dtype).removeprefix("torch."),
        "--round-wo-a-input": str(args.round_wo_a_input),
        "bounded replay": str(args.decoder_replay == "bounded"),
        "--disaggregation-transfer-backend": args.disaggregation_transfer_backend,
    }
