"""Keeping users' text from becoming control tokens, once a template has mixed it with its own."""

import re
import secrets

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

MARKUP = re.compile(r"\s*[<\[].+[>\]]\s*", re.DOTALL)  # some vocabularies leave their role markers unflagged


class Escaper:
    """Breaks each spelling with a mark. `encoder` looks for added tokens first, and only then drops the marks.

    So text without a spelling is encoded exactly as the tokenizer would, across the template's seams too.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, sentencepiece: bool) -> None:
        self._mark = f"{secrets.randbits(64):020d}"  # digits come through `tojson`, `upper` and the like
        added = [token for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
        spellings = {token.content.strip() for token in added if token.special or MARKUP.fullmatch(token.content)}
        controls = sorted(spelling for spelling in spellings if len(spelling) > 1)
        self._starts = re.compile(_first_letters(controls))
        cuts = tuple(letter for letter in "<[" if _cuts_cleanly(letter, added))
        whole = [token.content for token in added if token.content in spellings and token.content.startswith(cuts)]
        self._cuts = re.compile(f"(?={_first_letters(whole)})")
        self._beginnings = {spelling[:end] for spelling in controls for end in range(1, len(spelling))}
        self._endings = {spelling[start:] for spelling in controls for start in range(1, len(spelling))}
        self._longest = max(map(len, controls), default=0)

        self.encoder = tokenizers.Tokenizer(tokenizer.model)
        self.encoder.normalizer = normalizers.Sequence(
            [normalizers.Replace(self._mark, ""), *filter(None, [tokenizer.normalizer])]
        )
        splits = [tokenizer.pre_tokenizer]
        if sentencepiece:  # such a model has the control tokens among its pieces, and may join them up from letters
            splits.append(pre_tokenizers.Split(tokenizers.Regex(self._starts.pattern), "merged_with_previous"))
        self.encoder.pre_tokenizer = pre_tokenizers.Sequence([split for split in splits if split is not None])
        self.encoder.add_tokens(
            [_unnormalised(token) if token.content.strip() in spellings else token for token in added]
        )

    def escape(self, text: str) -> str:
        """Also marks a part of a spelling at either end, which a neighbour could complete."""
        text = self._starts.sub(rf"\g<0>{self._mark}", text)
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        sizes = range(1, min(self._longest, end - start + 1))
        before = self._mark * any(text[start : start + size] in self._endings for size in sizes)
        after = self._mark * any(text[end - size : end] in self._beginnings for size in sizes)
        return text[:start] + before + text[start:end] + after + text[end:] if before or after else text

    def split(self, prompt: str) -> list[str]:
        """Cuts before control tokens, so that the pieces encode one by one as they do together."""
        return self._cuts.split(prompt)


def _cuts_cleanly(letter: str, added: list[AddedToken]) -> bool:
    """Whether no added token can reach across the place before `letter`, or look behind it."""
    return not any(
        letter in token.content[1:] or (token.content.startswith(letter) and (token.lstrip or token.single_word))
        for token in added
    )


def _unnormalised(token: AddedToken) -> AddedToken:
    """The same token, to be looked for while the marks are still there."""
    return AddedToken(
        token.content, single_word=token.single_word, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
    )


def _first_letters(spellings: list[str]) -> str:
    """A pattern for the first letter of any of them, which Python and the tokenizer's library read alike."""
    rests: dict[str, list[str]] = {}
    for spelling in spellings:
        rests.setdefault(spelling[0], []).append(re.escape(spelling[1:]))
    return "|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()) or "(?!)"
