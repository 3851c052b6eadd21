"""What was written or stored with the first release still works. Never edit samples/."""
