"""The fields of the calls that abort, pause, replace weights and take profiles."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.requests import Label

DEFAULT_GROUP = "weight_update_group"

Name = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"\A[^\x00-\x1f\x7f]*\Z")]  # these are logged
Size = Annotated[int, Meta(ge=0, le=2**62)]


class AbortRequest(Struct, frozen=True):
    rid: Label = ""
    abort_all: bool = False

    @property
    def prefix(self) -> str:
        if not self.rid and not self.abort_all:
            raise RequestError("Give a `rid`, or set `abort_all`.")
        return "" if self.abort_all else self.rid


class PauseRequest(Struct, frozen=True):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class WeightUpdate(Struct, frozen=True, kw_only=True):
    weight_version: Label | None = None
    flush_cache: bool = True
    abort_all_requests: bool = False
    keep_pause: bool = False
    load_format: Literal["auto", "safetensors"] = "auto"


class DiskUpdate(WeightUpdate, frozen=True):
    model_path: Name


class GroupUpdate(WeightUpdate, frozen=True):
    names: list[Name]
    dtypes: list[Name]
    shapes: list[list[Size]]
    group_name: Name = DEFAULT_GROUP
    checksums: list[Size] | None = None


class InitGroupRequest(Struct, frozen=True):
    master_address: Name
    master_port: Size
    rank_offset: Size
    world_size: Size
    group_name: Name = DEFAULT_GROUP
    backend: Name = "nccl"


class DestroyGroupRequest(Struct, frozen=True):
    group_name: Name = DEFAULT_GROUP


class BeginUpdateRequest(Struct, frozen=True):
    selector: Literal["all"] = "all"
    abort_all_requests: bool = False


class VersionChange(Struct, frozen=True):
    new_version: Label
    abort_all_requests: bool = True


class ProfileRequest(Struct, frozen=True):
    output_dir: Name | None = None
    num_steps: Annotated[int, Meta(ge=1, le=2**62)] | None = None
    activities: Annotated[tuple[Literal["CPU", "GPU"], ...], Meta(min_length=1)] = ("CPU", "GPU")
    profile_prefix: Annotated[str, Meta(pattern=r"\A[\w.-]{0,64}\Z")] = ""
    with_stack: bool = False
    record_shapes: bool = False
