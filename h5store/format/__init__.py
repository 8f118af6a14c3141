"""The bytes on disk: the manifest, records and blocks, and a shard's directory."""
