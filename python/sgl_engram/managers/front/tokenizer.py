"""Between text and token ids."""

import codecs
from collections.abc import Iterable
from pathlib import Path

import tokenizers

from sgl_engram.configs.errors import StartupError
from sgl_engram.managers.front.errors import RequestError


def _byte_alphabet() -> dict[str, int]:
    """A byte-level vocabulary spells visible Latin-1 bytes as themselves, and the rest in order from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + rank): byte for rank, byte in enumerate(hidden)}


BYTE_ALPHABET = _byte_alphabet()


class Tokenizer:
    """A byte-level tokenizer. Any thread may use it, and `encode` lets other threads run meanwhile."""

    def __init__(self, file: Path) -> None:
        try:
            self._model = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"Cannot read the tokenizer {file}: {error}") from None
        if not isinstance(self._model.decoder, tokenizers.decoders.ByteLevel):
            raise StartupError(f"{file} is not a byte-level tokenizer. --skip-tokenizer-init serves token ids instead.")
        self._model.no_padding()
        self._model.no_truncation()
        self.longest_token = max(map(len, self._model.get_vocab()))  # no token covers more characters
        self._special = {token for token, added in self._model.get_added_tokens_decoder().items() if added.special}
        self._bytes: dict[int, bytes] = {}
        self._plain = tokenizers.Tokenizer(self._model.model)  # it shares the vocabulary, less the added tokens
        self._plain.normalizer, self._plain.pre_tokenizer = self._model.normalizer, self._model.pre_tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The text has a lone surrogate at position {error.start}.") from None
        # Only the batch calls release the interpreter's lock.
        return list(self._model.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """Encodes each text without the added tokens, so that spelling one does not make one."""
        return [encoding.ids for encoding in self._plain.encode_batch_fast(texts, add_special_tokens=False)]

    def token_id(self, spelling: str) -> int | None:
        token: int | None = self._model.token_to_id(spelling)
        return token

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool) -> str:
        return b"".join(self.token_bytes(token, skip_special_tokens) for token in tokens).decode(errors="replace")

    def token_bytes(self, token: int, skip_special_tokens: bool = False) -> bytes:
        if skip_special_tokens and token in self._special:
            return b""
        if token not in self._bytes:
            spelling = self._model.id_to_token(token) or ""  # a model's vocabulary may be padded
            try:
                self._bytes[token] = bytes(BYTE_ALPHABET[letter] for letter in spelling)
            except KeyError:  # added tokens are plain text
                self._bytes[token] = spelling.encode()
        return self._bytes[token]

    def token_name(self, token: int) -> str:
        """Tokens that are not whole characters are named by their bytes, so that they differ as keys."""
        spelling = self.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class Detokenizer:
    """Decodes token by token. The pieces join up to `Tokenizer.decode`, and none ends inside a character."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def step(self, token: int) -> str:
        return self._utf8.decode(self._tokenizer.token_bytes(token, self._skip_special_tokens))

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._utf8.decode(b"", final=True)
