"""What the name of a file says of the split that it belongs to."""

import re

TRAINING = {"train", "training"}
HELD_OUT = {"test", "testing", "val", "valid", "validation", "dev", "eval", "evaluation"}
HELD_OUT |= {"heldout", "holdout"}


def words_of(name: str) -> list[str]:
    """Find `test` in `my_test`, `myTest`, `testset` and `testdata` alike."""
    words = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return [re.sub(r"\B(set|data)$", "", word.lower()) for word in words]
