"""Take a text's own BOS and EOS off, where the tokenizer or h5store is about to add them."""

from h5store.preprocess.tokenize.encoding import Text
from h5store.preprocess.tokenize.tokenizer import Tokenizer


def without_bos_eos(text: Text, tokenizer: Tokenizer, adds_eos: bool) -> Text:
    special = tokenizer.around_text
    bos = tokenizer.spelled(special.before)
    eos = tokenizer.spelled(special.after + special.eos if adds_eos else special.after)
    whole: str = text.text
    start, stop = 0, len(whole)
    while bos and whole[start:].lstrip().startswith(bos):
        start = whole.index(bos, start) + len(bos)
    while eos and whole[start:stop].rstrip().endswith(eos):
        stop = whole.rindex(eos, start, stop)
    if text.spans is None:
        return text._replace(text=whole[start:stop])
    spans = [(max(first, start) - start, min(last, stop) - start) for first, last in text.spans]
    return text._replace(text=whole[start:stop], spans=[(a, b) for a, b in spans if a < b])
