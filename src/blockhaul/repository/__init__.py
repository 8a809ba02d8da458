"""The format, as docs/format.md describes it: keys, blobs, packs, maps, snapshots, index."""
