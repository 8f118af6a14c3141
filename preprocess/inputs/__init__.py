"""Turn files and data sets into records, in tasks that depend only on the inputs and options."""
