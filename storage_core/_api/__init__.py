"""The objects and functions that users hold, which check their arguments and call the layers."""
