"""Typed, reference-counted buffers on any device."""
