"""Mills: child processes that hash, compress and seal for a backup with more cores than one GIL
can feed.

A mill does nothing but compute, on shared memory. Sources, the store, the index, leases and limits
all stay in the parent, so every kind of source can use mills, and the result is the same.
"""
