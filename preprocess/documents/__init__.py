"""Sources of documents, the sinks that take them, and the one loop between the two."""
