"""Tests of what users install, and of how they install it."""
