"""The launch of each kind of operation."""
