"""Where the bytes of each allocation are: in a block of its device, or in a backing.

`devices` opens a device and gives it a `tiers.Tier`: its pools under one limit. `allocating` takes
blocks there, and `room` lists the ways to make room for one. `eviction` chooses what should leave,
`spilling` moves it out, and `access`, through which all use of memory goes, brings it back.
"""
