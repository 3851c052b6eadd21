"""Who owns each block of memory, and who may touch it when.

From the bottom up: `engine` calls one device's driver, `block` is one piece of its memory, `pool`
caches blocks, `place` gathers all that a device has, and `allocation` leases a block out. `guards`
keep threads apart, `ordering` keeps streams apart, and `staging` bounds what is in flight.
"""
