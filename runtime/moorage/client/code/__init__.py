"""Pinning the user's own code: which files a job needs, as they are at its submission."""
