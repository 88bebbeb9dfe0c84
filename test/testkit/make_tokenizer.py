"""A small byte-level BPE tokenizer with DeepSeek's control tokens, and many spellings that Engram folds together."""

import collections
import itertools

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, PAD = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"
SYSTEM, IMAGE = "<｜System｜>", "<｜deepseek_image｜>"
_TAGS = "latest_reminder action query authority domain title read_url ref /ref box /box point /point polygon /polygon"
_CHAT = [SYSTEM, "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"]
MARKERS = [*_CHAT, *(f"<｜{name}｜>" for name in _TAGS.split()), IMAGE]

PIECES = r"\p{N}{1,3}| ?\p{L}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
WORDS = """the of and to in is that for it as with was on be by at this have from or an are not you
we they he she but can will one two all there what when which who how why if then than so no yes do
has had more some time day year way man world life hand part place work week case point number name
value type string true false null call calls invoke parameter function tool result user system image
picture red green blue small large new old good long first last high low left right open close read
write think answer question reason effort help hello please thanks water river stone tree bird city
house road light night sun moon rain weather paris model token cache server cafe resume naive uber
senor about after again because before between every other through under while describe compare
second""".split()
OTHER_PIECES = (
    "café| café|Café| CAFÉ|résumé| résumé|naïve| naïve|über| Über|señor| señor|é|É|è|ü|ñ|ａ|Ａ|ﬁ|"
    '你好|世界|中文|模型|图片|🙂|  |    |\n\n|\r\n|\t\t| \n|10|12|20|42|100|123|":|",| "|{"|"}|</|="|">|...|),'
).split("|")


def byte_alphabet():
    """The usual printable stand-in for each of the 256 byte values."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return [chr(b if b in printable else next(spare)) for b in range(256)]


def learn_merges(n_tokens, rng):
    """Byte-pair merges over spelling variants of WORDS, until `n_tokens` new tokens exist."""
    alphabet = byte_alphabet()
    counts = dict.fromkeys(OTHER_PIECES, 400)
    for word in WORDS:
        base = int(rng.integers(4, 40))
        for form, share in ((word, 4), (word.title(), 2), (word.upper(), 1)):
            counts[form] = base * share
            counts[" " + form] = base * share * 2
    corpus = [([alphabet[b] for b in text.encode()], n) for text, n in counts.items()]
    merges, tokens = [], {}
    while len(tokens) < n_tokens:
        pairs = collections.Counter()
        for symbols, n in corpus:
            for pair in itertools.pairwise(symbols):
                pairs[pair] += n
        if not pairs:
            raise ValueError(f"the word list yields only {len(tokens)} merged tokens: lower `vocab`")
        best = max(pairs, key=lambda pair: (pairs[pair], pair))
        merges.append(best)
        tokens["".join(best)] = None
        for symbols, _ in corpus:
            i = 0
            while i + 1 < len(symbols):
                if (symbols[i], symbols[i + 1]) == best:
                    symbols[i : i + 2] = ["".join(best)]
                i += 1
        corpus = [entry for entry in corpus if len(entry[0]) > 1]
    return merges, list(tokens)


def build_tokenizer(vocab_size, rng):
    """Ids run as in the real file: BOS, EOS, PAD, the bytes, the merges, then the markers."""
    merges, merged = learn_merges(vocab_size - 3 - 256 - len(MARKERS), rng)
    ordered = [BOS, EOS, PAD, *sorted(byte_alphabet()), *merged]
    tok = Tokenizer(models.BPE({text: i for i, text in enumerate(ordered)}, merges))
    tok.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tok.post_processor = processors.ByteLevel(trim_offsets=False)
    tok.decoder = decoders.ByteLevel()
    tok.add_special_tokens([AddedToken(t, normalized=False, special=True) for t in (BOS, EOS, PAD)])
    tok.add_tokens([AddedToken(t, normalized=False, special=False) for t in MARKERS])
    assert tok.get_vocab_size() == vocab_size
    return tok
