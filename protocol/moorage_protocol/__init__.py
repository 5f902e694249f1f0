"""The vocabulary that coordinator, workers and clients share."""
