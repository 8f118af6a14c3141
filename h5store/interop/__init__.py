"""Other programs' files as sources: token files, and Model Zoo's shards."""
