"""Who owns each block of memory, and who may touch it when.

A `block` is memory from a backend, and a `pool` caches the free ones. An `allocation` owns a block
while it is in use, and a `view` describes elements in it. Every use of a view goes through
`access`, which keeps threads apart with `guards` and streams apart with `ordering`. `staging`
bounds the host memory of transfers, and `devices` opens a device and gives it its pools.
"""
