"""The one driver of every attack: batches, refilled lanes, and the re-check."""
