"""Sources that are made of others: joined, packed, blanked, with more columns; and views."""
