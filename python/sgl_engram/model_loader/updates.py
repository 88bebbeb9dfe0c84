"""Changing a served model's weights, from a checkpoint or from a trainer."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence

import msgspec
import torch
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.ranks import WHOLE, Rendezvous
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.text_files import typed_path
from sgl_engram.configs.units import show_bytes
from sgl_engram.distributed.groups import HostGroup, Parallel
from sgl_engram.distributed.trainer_group import Broadcast, TrainerGroup
from sgl_engram.layers.engram.vocabulary import load_token_map
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_engram.model_loader.identity import Checksummed
from sgl_engram.model_loader.inventory import list_problems
from sgl_engram.model_loader.loader import ModelLoader
from sgl_engram.model_loader.manifest import (
    ManifestEntry,
    ReceivedTensors,
    batches,
    parse_manifest,
    peak_bytes,
    unpaired,
)
from sgl_engram.model_loader.writer import WeightWriter

logger = logging.getLogger(__name__)

_MAX_GROUPS = 16
_MAX_GROUP_RANKS = 65536
_ABOUT_CHECKSUMS = (
    "For each tensor that it broadcasts, the trainer must list the sum of its bytes plus their number: "
    "`int(t.flatten().view(torch.uint8).sum()) + t.nbytes`. To accept trainers that list none, such as those written "
    "for SGLang, and the risk of serving wrong weights, start the server with --allow-unchecked-weight-updates."
)


class UpdateRefused(Exception):
    """No weight that is served has changed."""


class UpdateBroken(Exception):
    """Some weights have changed, and `WeightUpdater.unfit` is set."""


class WeightUpdater:
    """All ranks call each method together, with no step in flight, and all get the same outcome."""

    def __init__(
        self,
        args: ServerArgs,
        config: ModelConfig,
        loader: ModelLoader,
        token_map: Sequence[int],
        device: torch.device,
        parallel: Parallel,
    ) -> None:
        self._args, self._config, self._inventory, self._token_map = args, config, loader.inventory, token_map
        self._device, self._host, self._layout = device, parallel.host, parallel.layout
        self._peers = parallel.peers
        self._writer, self._mapped = WeightWriter(loader.loaded, device), loader.loaded.mapped
        self._in_files = [name for mapped in self._mapped for name in mapped.dtypes]
        self._expert_cache = loader.loaded.expert_cache
        self._groups: dict[str, TrainerGroup] = {}
        self._waiting: dict[ManifestEntry, Tensor] = {}  # codes without their scales, and the reverse
        self._dirty: set[str] = set()  # labels that a failed update may have written in part
        self._writing = False  # whether this rank has written anything in the current update
        self.on_progress: Callable[[float], None] = lambda _: None  # told how many seconds the next piece may take
        self.on_layout_change: Callable[[], None] = lambda: None  # CUDA graphs must be captured again
        self._identity, self._dtype = loader.identity, getattr(torch, config.dtype(args, device.type))
        self._unread: Checkpoint | None = None
        self._in_any_ranks_files: set[str] = set()
        if loader.checkpoint:
            lists = self._host.all_gather(msgspec.msgpack.encode(self._in_files))
            self._in_any_ranks_files.update(*map(msgspec.msgpack.decode, lists))
            self._checksum_the_rest(loader.checkpoint)
            self._identity.exchange(self._host)

    @property
    def identity(self) -> str:
        """A checksum of every tensor, equal on all ranks and on all servers that have the same weights.

        Only prefill and decode servers sum the tensors that stay in files ahead. On others, asking may read them whole.
        """
        if self._unread:
            self._identity.read_files(self._unread, self._in_any_ranks_files, self._dtype, WHOLE)
            self._identity.exchange(HostGroup())
            self._unread = None
        return str(self._identity)

    @property
    def known_identity(self) -> str | None:
        """`identity`, unless that would have to read files first."""
        return None if self._unread else self.identity

    @property
    def unfit(self) -> str | None:
        """Why the model must not run, if its weights are a mixture."""
        if self._dirty:
            return (
                f"A weight update failed half-way. Send its {len(self._dirty)} tensors again, such as "
                f"{min(self._dirty)}, or update from disk."
            )
        if entry := next(iter(self._waiting), None):
            return f"A weight update is incomplete: {entry.label} has come without {entry.partner}."
        return None

    def check_files(self) -> None:
        """Before a step's results are used: raises if a table's file has changed under it, which ends the server."""
        problem, layout = "", self._layout
        try:
            for table in self._mapped:
                table.check()
        except StartupError as error:
            problem = str(error)
        if self._mapped and layout.machine.count % layout.attention.count:  # other machines' files count too
            problem = max(self._peers.all_gather(problem.encode(errors="replace"))).decode()
        if problem:
            raise StartupError(problem)

    def from_disk(self, model_path: str) -> None:
        names = self._inventory.specs
        with self._on_all_ranks():
            checkpoint = self._open(model_path)
            mappings = [[checkpoint.map(name) for name in mapped.dtypes] for mapped in self._mapped]
            sample = checkpoint.sample(names)
            self._check_free_memory(self._writer.scratch_bytes)
        if len(set(self._host.all_gather(sample))) > 1:
            raise UpdateRefused(f"The machines have different weights in {model_path}.")
        with self._on_all_ranks(names):
            self._writing = True
            self._writer.write(Checksummed(checkpoint, self._identity), names)
            for mapped, matrices in zip(self._mapped, mappings, strict=True):
                mapped.repoint(*matrices)
            if self._expert_cache:
                self._expert_cache.load(Checksummed(checkpoint, self._identity))
            self._checksum_the_rest(checkpoint)
        self._waiting, self._dirty = {}, set()
        logger.info("The weights are now those of %s.", model_path)

    def join_group(
        self, group_name: str, master_address: str, master_port: int, rank_offset: int, world_size: int, backend: str
    ) -> None:
        ranks = self._layout.tp_size
        if group_name in self._groups and not self._groups[group_name].closed:
            raise UpdateRefused(f"There is a group {group_name!r} already. Destroy it first.")
        if len(self._groups) == _MAX_GROUPS:
            self._groups = {name: group for name, group in self._groups.items() if not group.closed}
        if len(self._groups) == _MAX_GROUPS:
            raise UpdateRefused(f"There are {_MAX_GROUPS} groups already. Destroy one first.")
        if not 0 < master_port < 2**16:
            raise UpdateRefused(f"master_port {master_port} is not a port.")
        if not 0 < rank_offset <= world_size - ranks or world_size > _MAX_GROUP_RANKS:
            raise UpdateRefused(
                f"This server's {ranks} ranks do not fit from rank_offset {rank_offset} in a world_size of "
                f"{world_size}. Rank 0 is the trainer, and there may be {_MAX_GROUP_RANKS} in all."
            )
        rendezvous = Rendezvous(rank_offset + self._layout.rank, master_address, master_port)
        timeout = min(self._args.weight_update_timeout, self._args.dist_timeout / 2)  # other ranks wait meanwhile
        try:
            with self._on_all_ranks():
                group = TrainerGroup(group_name, rendezvous, world_size, ranks, backend.lower(), self._device, timeout)
                self._groups[group_name] = group
        except UpdateRefused:
            if group_name in self._groups:  # another rank has failed
                self.leave_group(group_name)
            raise
        if group.blind_spot and self._layout.rank == 0:
            allowed = self._args.allow_unchecked_weight_updates
            outcome = "can serve wrong weights" if allowed else "will be refused"
            notice = f"In the group {group_name!r}, updates without `checksums` {outcome}, since {group.blind_spot}."
            logger.warning("%s", notice if allowed else f"{notice} {_ABOUT_CHECKSUMS}")

    def leave_group(self, group_name: str) -> None:
        """Also of a closed group."""
        self._group(group_name).close()
        del self._groups[group_name]

    def close_groups(self, name: str | None = None) -> None:
        """After a failed call, whose broadcasts the next call would otherwise take for its own tensors.

        Unless `name` is that of a group, the trainer may have broadcast in any, so all are closed.
        """
        for group in [self._groups[name]] if name in self._groups else self._groups.values():
            group.close()

    def from_group(
        self,
        group_name: str,
        names: Sequence[str],
        dtypes: Sequence[str],
        shapes: Sequence[Sequence[int]],
        checksums: Sequence[int] | None = None,
    ) -> None:
        try:
            group = self._group(group_name)
            if group.closed:
                raise UpdateRefused(
                    f"The group {group_name!r} was closed when an update failed. Make it again with "
                    "init_weights_update_group."
                )
            if checksums is None and group.blind_spot and not self._args.allow_unchecked_weight_updates:
                raise UpdateRefused(f"This update needs `checksums`, since {group.blind_spot}. {_ABOUT_CHECKSUMS}")
            with self._on_all_ranks():
                entries = parse_manifest(names, dtypes, shapes, checksums, self._inventory, self._only_from_disk)
                arriving = peak_bytes(entries, self._waiting)
                self._check_free_memory(self._writer.scratch_bytes + (arriving if group.device == self._device else 0))
            self._receive_all(group, entries)
        except (UpdateRefused, UpdateBroken):
            self.close_groups(group_name)
            raise

    @functools.cached_property
    def _only_from_disk(self) -> dict[str, str]:
        """The tensors that a trainer cannot send, and what each is. All ranks have the same."""
        specs = self._inventory.specs if self._expert_cache else {}
        cached = {name: "a cached expert's" for name, spec in specs.items() if spec.role.startswith("fp4")}
        return dict.fromkeys(self._in_files, "a table that is read from its file") | cached

    def _receive_all(self, group: TrainerGroup, entries: Sequence[ManifestEntry]) -> None:
        used = [entry for entry in entries if entry.name in self._inventory.specs]
        with self._on_all_ranks([entry.label for entry in used]):
            waiting = self._waiting
            try:
                for batch in batches(entries):
                    waiting = self._receive(group, batch, waiting)
                    self._progress()
            except Exception:
                self._progress()
                group.close()  # at once, or the GPU and the other ranks would go on waiting for a broadcast
                raise
        written = {entry.label for entry in [*self._waiting, *used]} - {entry.label for entry in waiting}
        self._dirty = {label for label in self._dirty if written.isdisjoint([label, label.partition("[")[0]])}
        self._waiting = waiting

    def _open(self, model_path: str) -> Checkpoint:
        """Refuses all but another set of weights for the model that is served."""
        if not model_path or not typed_path(model_path).is_dir():
            raise StartupError(f"{model_path!r} is not a folder.")
        args = dataclasses.replace(self._args, model_path=model_path, tokenizer_path=None, revision=None)
        config = ModelConfig.load(args, config_only=True)
        new, old = (
            msgspec.structs.asdict(one.family) | {"image_token_id": one.image_token_id}
            for one in (config, self._config)
        )
        if differing := [key for key in new | old if new.get(key) != old.get(key)]:
            raise StartupError(f"{config.path} is another model: its config.json differs in {', '.join(differing)}.")
        folds = config.use_engram and config.tokenizer_file and not self._args.tokenizer_path
        if folds and load_token_map(config) != self._token_map:
            raise StartupError(f"{config.tokenizer_file} folds tokens otherwise than the tokenizer that is served.")
        checkpoint = Checkpoint(config.path, pinned=self._device.type == "cuda", on_read=self._progress)
        checkpoint.check(self._inventory)
        dtypes = {name: dtype for mapped in self._mapped for name, dtype in mapped.dtypes.items()}
        changed = {name: f"is no longer {dtype}" for name, dtype in dtypes.items() if checkpoint.dtype(name) != dtype}
        if changed:
            raise StartupError(f"Tables that are read from their files must keep their dtype:{list_problems(changed)}")
        return checkpoint

    def _receive(
        self, group: TrainerGroup, batch: Sequence[ManifestEntry], waiting: dict[ManifestEntry, Tensor]
    ) -> dict[ManifestEntry, Tensor]:
        """Receive a batch, write what is complete, and return what is not."""
        expected = [Broadcast(entry.label, entry.nbytes, entry.invalid_last_byte, entry.checksum) for entry in batch]
        received = zip(batch, group.receive(expected, self._progress), strict=True)
        arrived = {entry: raw.view(entry.dtype).view(entry.shape) for entry, raw in received}
        held = waiting | arrived
        waiting = {entry: held.pop(entry) for entry in unpaired(held)}
        source = ReceivedTensors(held, self._identity)
        self._writing |= any(entry.name in self._inventory.specs for entry in held)
        self._writer.write(source, source.by_name.keys())
        for entry, tensor in held.items():
            self._identity.record_optional(entry.name, None if entry.label == entry.name else entry.first_row, tensor)
        return waiting

    def _checksum_the_rest(self, checkpoint: Checkpoint) -> None:
        """The tensors of `checkpoint` that loading it does not record in the identity."""
        self._identity.read_optional(checkpoint)
        if self._args.disaggregation_mode == "null":
            self._unread = checkpoint if self._in_any_ranks_files else None
        else:
            self._identity.read_files(checkpoint, self._in_any_ranks_files, self._dtype, self._layout.world)

    def _progress(self) -> None:
        self.on_progress(self._args.weight_update_timeout)

    def _group(self, name: str) -> TrainerGroup:
        if name not in self._groups:
            raise UpdateRefused(f"There is no group {name!r}. Make it with init_weights_update_group.")
        return self._groups[name]

    def _check_free_memory(self, size: int) -> None:
        """Refuse now, rather than run out of memory half-way."""
        if self._device.type == "cuda":
            try:
                torch.empty(size, dtype=torch.uint8, device=self._device)
            except torch.OutOfMemoryError:
                raise StartupError(
                    f"The update needs {show_bytes(size)} of free GPU memory. Send smaller tensors, as "
                    "name[first:end], or lower --mem-fraction-static."
                ) from None

    @contextlib.contextmanager
    def _on_all_ranks(self, labels: Collection[str] = ()) -> Iterator[None]:
        """If the block fails on any rank, it does on all. `labels` are the tensors that it may write."""
        self._writing, problem = False, ""
        self._progress()
        try:
            yield
        except (StartupError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            problem = str(error) or type(error).__name__
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # forwards may run on other streams, which could not use what is cached
        self.on_progress(self._args.dist_timeout)  # the slowest rank may take long, and has its own watchdog
        problems = [text.decode() for text in self._host.all_gather(problem.encode(errors="replace")) if text]
        self._identity.exchange(self._host)
        if any(changed for (changed,) in self._host.all_gather_integers([self._writer.take_layout_change()])):
            self.on_layout_change()
        if not problems:
            return
        if not any(wrote for (wrote,) in self._host.all_gather_integers([self._writing])):
            raise UpdateRefused(problems[0])
        self._dirty.update(labels)
        raise UpdateBroken(f"{problems[0]}\n{self.unfit}")
