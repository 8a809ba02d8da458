"""Backing up and restoring trees of files. A stream is a tree whose root is a file."""
