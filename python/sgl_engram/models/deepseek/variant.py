"""How a family's shared layers differ from the other's, beyond their sizes."""

from dataclasses import dataclass

from sgl_kernel_ext.formats import RecordFormat


@dataclass(frozen=True, kw_only=True)
class Variant:
    window_format: RecordFormat
    entry_format: RecordFormat  # of compressed KV
    query_norm: bool  # whether each query head is scaled to unit RMS
    hadamard: bool  # whether index queries and keys take the Hadamard rotation
    shares_picks: bool  # whether a layer without an indexer takes an earlier one's picks. If not, it sees every entry
    own_reads: bool  # whether a sublayer makes the weights by which its input is read. If not, the one before does
    image_bias: bool  # whether routers have a second bias, for images
    hash_layers: int  # how many of the first layers route by token id
    draft_inputs: tuple[int, ...]  # the layers whose entering streams the draft reads. The head counts as one more
    markov_names: tuple[str, str]  # of the draft's Markov embedding and head
