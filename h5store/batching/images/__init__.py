"""From stored images to the pixels of a batch."""
