"""The hub: stateless replicas that schedule a fleet's jobs. It needs the `hub` extra.

All state is in the database, and each change to it is one transaction. A job changes only while
its spoke's row is locked, so any number of replicas may act on it, late or twice.
"""
