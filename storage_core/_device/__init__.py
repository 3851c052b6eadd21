"""Finds the installed backends, and opens their devices.

`plugins` lists entry points, `protocol` checks what a plugin provides, and `registry` starts each
backend on first use. An open device is a `context.DeviceContext`, whose streams and events are in
`streams`. `meta` and `plain` are the built-in backends.
"""
