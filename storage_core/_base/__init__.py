"""What all layers need: device names, dtypes, shapes, sizes, locks, fork and the build in use."""
