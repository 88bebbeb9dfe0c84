"""The command line of `verify`, and its report."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.family import Dtype
from sgl_engram.configs.flags import TIMEOUT_VARIABLES, from_command_line
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.table_placement import HOST_LAYOUT, HOST_TABLE
from sgl_engram.entrypoints.verify.prompts import make_prompts
from sgl_engram.entrypoints.verify.trials import Difference, compare
from sgl_engram.entrypoints.verify.variants import variants_of

# In the published model: within the window, past the indexer's top-k, and past its candidate blocks.
LENGTHS = (100, 3000, 20000)
FLOAT32_TOLERANCE, ROUNDED_TOLERANCE = 2e-3, 0.25
APPROXIMATE = "bounded replay"


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="sgl-engram verify",
        usage="%(prog)s --model-path DIR [options] [the flags of serve]",
        description="Compare a deployment's logprobs with the plainest configuration's, one feature at a time.",
        allow_abbrev=False,
    )
    parser.add_argument("--lengths", type=int, nargs="+", metavar="N", help=f"Of the prompts. {list(LENGTHS)}")
    parser.add_argument("--new-tokens", type=int, default=32, metavar="N", help="To generate from each. [32]")
    parser.add_argument("--text", type=Path, metavar="FILE", help="To cut the prompts from. [Python's manual]")
    parser.add_argument("--tolerance", type=float, metavar="X", help="For rows that may round differently.")
    own, others = parser.parse_known_args(argv)
    if min(own.new_tokens, *own.lengths or LENGTHS) < 1 or not 0 <= (own.tolerance or 0) < math.inf:
        parser.error("--lengths and --new-tokens must be positive, and --tolerance a number from 0 up")
    for variable in TIMEOUT_VARIABLES:  # a fleet may set them, but a whole server refuses them once they are flags
        os.environ.pop(variable, None)
    try:
        args = from_command_line(others, log_level="warning")
        differences, dtype = _measure(args, own.lengths, own.new_tokens, own.text)
    except (StartupError, ValueError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    default = FLOAT32_TOLERANCE if dtype == "float32" else ROUNDED_TOLERANCE
    text, passed = report(differences, default if own.tolerance is None else own.tolerance)
    print(text)
    sys.exit(0 if passed else 2)


def report(differences: Sequence[Difference], tolerance: float) -> tuple[str, bool]:
    """Each row has the features of those above it, so the first that fails is the one to look at."""
    lengths = sorted(differences[0].means)
    rows = [["Feature added", *(f"Mean at {length}" for length in lengths), "Largest", ""]]
    failed = []
    for each in differences:
        if each.feature == APPROXIMATE:
            verdict = "approximate"
        elif each.same_bits is None:
            verdict = "ok" if max(each.means.values()) <= tolerance else "DIFFERS"
        else:
            verdict = "equal" if each.same_bits else "DIFFERS"
        failed += [each.feature] * (verdict == "DIFFERS")
        rows.append(
            [each.feature, *(f"{value:.2g}" for value in (*map(each.means.get, lengths), each.largest)), verdict]
        )
    table = [f"{first:<28}{''.join(f'{cell:>15}' for cell in cells)}  {last}".rstrip() for first, *cells, last in rows]
    ending = f"The first to differ is {failed[0]}." if failed else "No feature differs."
    return "\n".join([*table, f"Where equal bits are not promised, a mean may be {tolerance:g}. {ending}"]), not failed


def _measure(
    args: ServerArgs, lengths: Sequence[int] | None, new_tokens: int, text: Path | None
) -> tuple[list[Difference], Dtype]:
    if args.nnodes > 1 or args.disaggregation_mode != "null":
        raise StartupError("verify starts whole servers on one machine: leave out --nnodes and --disaggregation-mode.")
    for variable in (HOST_TABLE, HOST_LAYOUT):  # they are part of `args` now, and would contradict the plainer variants
        os.environ.pop(variable, None)
    config = ModelConfig.load(args)
    room = min(config.context_len, args.max_total_tokens or config.context_len) - new_tokens - 1
    if room < max(lengths or [1]):
        raise StartupError(f"The context and the KV pool leave room for prompts of {max(room, 0)} tokens at most.")
    lengths = sorted(set(lengths or (min(length, room) for length in LENGTHS)))
    prompts = make_prompts(config, lengths, text)
    on_ids = replace(args, skip_tokenizer_init=True, chat_template=None)
    variants = variants_of(on_ids, max(lengths) + new_tokens + 1, config.family)
    found, device = compare(
        variants, config, prompts, new_tokens, lambda feature: print(f"Starting: {feature}", file=sys.stderr)
    )
    return found, config.dtype(args, device)
