"""The readers and writers of h5store's own shards: rows in format 1, documents in format 2."""
