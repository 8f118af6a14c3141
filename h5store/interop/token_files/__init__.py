"""Files of token ids that other programs write, as stores of documents."""
