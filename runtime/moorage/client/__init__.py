"""The SDK: submitting work, and getting its results."""
