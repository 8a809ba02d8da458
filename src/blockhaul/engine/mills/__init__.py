"""Mills: child processes that take over the work that one GIL cannot keep up with.

A mill hashes, compresses and seals on shared memory, and reads and writes a directory's small
files. Other sources, the store, the index, leases and limits stay in the parent, so every kind of
source can use mills, and the result is the same.
"""
