"""Cerebras Model Zoo's folders, read where they lie."""
