"""S3 payloads that move memory to memory, while their requests stay on HTTP. See docs/rdma.md.

`client` and `server` are the two ends. Neither loads a C library until a transport is opened.
"""
