"""Moves, converts and fills elements, by a backend's fast path or else by a fallback.

`operations` takes the guards and picks the way: `routes` for packed bytes, `conversion` for another
dtype, `strided` for anything with gaps, and `filling`. Those four are never given an empty view or
meta storage. `pages` copies chosen places of an axis. All of them reach a backend through
`transfers`, and host scratch memory through `staging`. `backings` keep what is spilled.
"""
