"""The x-amz-rdma-token form, with the libfabric token. The server moves the bytes."""
