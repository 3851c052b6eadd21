"""The backends that need no plugin: `meta`, and a plain `cpu`."""
