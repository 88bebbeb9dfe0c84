"""Between text and token ids."""

import codecs
import functools
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import tokenizers

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.tokenizer_spec import SPACE, is_sentencepiece, read_tokenizer
from sgl_engram.frontend.errors import RequestError, TooManyTokensError
from sgl_engram.frontend.escaping import Escaper
from sgl_engram.frontend.lru import SharedLru
from sgl_engram.protocol.token_ids import TokenIds

MAX_TOKENS = 2**21  # of one call: the library holds some 300 bytes for each
SLICE_CHARACTERS = 2**16
CACHE_BYTES = 2**28  # of texts and their ids: some 25 million tokens
CACHE_ENTRY_BYTES = 400  # for its tuples and its places in the cache's tables
FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """A byte-level vocabulary spells visible Latin-1 bytes as themselves, and the rest in order from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + rank): byte for rank, byte in enumerate(hidden)}


BYTE_ALPHABET = _byte_alphabet()


class Tokenizer:
    """A byte-level or SentencePiece tokenizer. Any thread may use it, and encoding lets other threads run."""

    def __init__(self, file: Path) -> None:
        spec = read_tokenizer(file)
        try:
            self._model = tokenizers.Tokenizer.from_str(json.dumps(spec))
        except Exception as error:  # the library raises nothing narrower
            cause = str(error).partition(" at line ")[0]  # the place that it names is not in the file
            raise StartupError(f"Cannot read the tokenizer {file}: {cause}") from None
        self._sentencepiece = is_sentencepiece(spec)
        # What encoding puts in front of a text, and decoding takes off again.
        self.leading_space = " " if self._model.decoder.decode([f"{SPACE}a"]) == "a" else ""
        self.longest_token = max(map(len, self._model.get_vocab()))  # no token covers more characters
        self._special = {token for token, added in self._model.get_added_tokens_decoder().items() if added.special}
        self._cache: SharedLru[tuple[int, TokenIds]] = SharedLru(CACHE_BYTES, lambda entry: entry[0])
        self._bytes: dict[int, bytes] = {}
        self._plain = tokenizers.Tokenizer(self._model.model)  # it shares the vocabulary, less the added tokens
        self._plain.normalizer, self._plain.pre_tokenizer = self._model.normalizer, self._model.pre_tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_all([text], add_special_tokens)[0]

    def encode_all(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        return _encode(self._model, texts, add_special_tokens)

    def encode_plain(self, texts: list[str], cache_scope: str) -> list[TokenIds]:
        """Encodes each text without the added tokens, so that spelling one does not make one."""
        return self._encode_cached(self._plain, texts, cache_scope)

    def escape(self, text: str) -> str:
        return self._escaper.escape(text)

    def encode_escaped(self, text: str, cache_scope: str) -> TokenIds:
        return TokenIds.join(self._encode_cached(self._escaper.encoder, self._escaper.split(text), cache_scope))

    def token_id(self, spelling: str) -> int | None:
        token: int | None = self._model.token_to_id(spelling)
        return token

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool) -> str:
        """`tokens` begin a text. To continue one, use a `Detokenizer`."""
        spelling = bytearray()
        for token in tokens:  # `join` would take 80 bytes for each, and keep the GIL meanwhile
            spelling += self.token_bytes(token, skip_special_tokens)
        return spelling.decode(errors="replace").removeprefix(self.leading_space)

    def token_bytes(self, token: int, skip_special_tokens: bool = False) -> bytes:
        if skip_special_tokens and token in self._special:
            return b""
        if token not in self._bytes:
            self._bytes[token] = self._decode_piece(self._model.id_to_token(token) or "")  # a vocabulary may be padded
        return self._bytes[token]

    def token_name(self, token: int) -> str:
        """Tokens that are not whole characters are named by their bytes, so that they differ as keys."""
        spelling = self.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _encode_cached(self, model: tokenizers.Tokenizer, texts: list[str], scope: str) -> list[TokenIds]:
        """Each turn of a conversation repeats the texts of the turn before, so only the new ones are encoded."""
        distinct = dict.fromkeys(texts)
        hits = self._cache.get_all([(id(model), scope, text) for text in distinct])
        known = {text: hit[1] for text, hit in zip(distinct, hits) if hit}
        new = [text for text in distinct if text not in known]
        for text, ids in zip(new, _encode(model, new, False)):
            known[text] = TokenIds.of(ids)
            size = sum(map(sys.getsizeof, (scope, text, known[text].data))) + CACHE_ENTRY_BYTES
            self._cache.put((id(model), scope, text), (size, known[text]))
        pieces = [known[text] for text in texts]
        if 4 * sum(map(len, texts)) > MAX_TOKENS:  # a character takes four tokens at most
            _check_count(sum(map(len, pieces)))
        return pieces

    def _decode_piece(self, spelling: str) -> bytes:
        if self._sentencepiece:
            byte = FALLBACK_BYTE.fullmatch(spelling)
            return bytes.fromhex(byte[1]) if byte else spelling.replace(SPACE, " ").encode()
        try:
            return bytes(BYTE_ALPHABET[letter] for letter in spelling)
        except KeyError:  # added tokens are plain text
            return spelling.encode()

    @functools.cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self._model, self._sentencepiece)


def _encode(model: tokenizers.Tokenizer, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    try:
        size = sum(len(text.encode()) for text in texts)
    except UnicodeEncodeError as error:
        raise RequestError(f"The text has a lone surrogate at position {error.start}.") from None
    if size > MAX_TOKENS:  # a token takes a byte or more
        _count_in_slices(model, texts)
    # Only the batch calls release the interpreter's lock.
    return [encoding.ids for encoding in model.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]


def _count_in_slices(model: tokenizers.Tokenizer, texts: list[str]) -> None:
    count = 0
    for text in texts:
        for start in range(0, len(text), SLICE_CHARACTERS):
            count += len(model.encode_batch_fast([text[start : start + SLICE_CHARACTERS]], add_special_tokens=False)[0])
            _check_count(count)


def _check_count(count: int) -> None:
    if count > MAX_TOKENS:
        raise TooManyTokensError(f"The text has more than the limit of {MAX_TOKENS} tokens.")


class Detokenizer:
    """Continues a text token by token. No piece ends inside a character."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def step(self, token: int) -> str:
        return self._utf8.decode(self._tokenizer.token_bytes(token, self._skip_special_tokens))

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._utf8.decode(b"", final=True)
