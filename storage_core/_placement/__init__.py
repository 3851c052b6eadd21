"""Where the bytes of each allocation are."""
