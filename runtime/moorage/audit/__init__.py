"""Checks of a log that need no coordinator."""

from moorage.audit.verification import Verification, verify

__all__ = ["Verification", "verify"]
