//! libfabric transport: providers, registration, RDMA and messages.
