"""Engram's compressed vocabulary, in which tokens that differ only in case, accents, width or spacing are one."""

from tokenizers import Regex, Tokenizer, normalizers

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.text_files import read_text
from sgl_engram.layers.engram.layout import EngramConfig

_LONE_SPACE = "\ue000"  # stands in for a token that is one space, which trimming would erase


def compress_vocabulary(tokenizer: Tokenizer) -> list[int]:
    """Each token id's compressed id, numbered in order of first appearance."""
    # These exact normalisers define the map: Python's own Unicode tables know more combining marks.
    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
            normalizers.Replace(Regex(r"\A \z"), _LONE_SPACE),
            normalizers.Strip(),
            normalizers.Replace(_LONE_SPACE, " "),
        ]
    )
    ids = range(tokenizer.get_vocab_size())
    texts = tokenizer.decode_batch([[token] for token in ids], skip_special_tokens=False)
    keys = (
        tokenizer.id_to_token(token) if "\ufffd" in text else fold.normalize_str(text) or text
        for token, text in zip(ids, texts, strict=True)
    )
    numbers: dict[str | None, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def load_token_map(config: ModelConfig) -> list[int]:
    """The map for every id of the model. Random weights without a tokenizer just fold ids onto the right count."""
    family = config.family
    assert isinstance(family, EngramConfig)
    size = family.engram_compressed_vocab_size
    if config.tokenizer_file is None:
        return [token % size for token in range(config.vocab_size)]
    text = read_text(config.tokenizer_file)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise StartupError(f"cannot load {config.tokenizer_file}: {error}") from None
    token_map = compress_vocabulary(tokenizer)
    if (found := len(set(token_map))) != size or len(token_map) > config.vocab_size:
        raise StartupError(
            f"{config.tokenizer_file} is not this model's tokenizer: its {len(token_map)} tokens fold to {found}, "
            f"but vocab_size is {config.vocab_size} and engram_compressed_vocab_size is {size}"
        )
    # An embedding may be padded past the tokenizer, and such ids can still be sent or drawn.
    return token_map + [token_map[family.engram_pad_token_id]] * (config.vocab_size - len(token_map))
