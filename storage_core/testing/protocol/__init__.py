"""Tests of the backend protocol, on the backend's own handles."""
