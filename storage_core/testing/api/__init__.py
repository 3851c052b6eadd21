"""Tests of the public API, on one device."""
