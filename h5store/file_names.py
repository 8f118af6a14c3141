"""What the name of a file says of the split that it belongs to."""

import re

TRAINING = {"train", "training"}
HELD_OUT = {"test", "testing", "val", "valid", "validation", "dev", "eval", "evaluation"}
HELD_OUT |= {"heldout", "holdout", "devtest"}


def words_of(name: str) -> list[str]:
    """Find `test` in `my_test`, `myTest`, `testset` and `testdata` alike."""
    name = re.sub(r"(?i)(h[eo]ld)[-_ ]?out", lambda found: f"{found[1]}out", name)
    words = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return [re.sub(r"\B(set|data)$", "", word.lower()) for word in words]
