//! Shared-memory transport: mapped regions, message rings and cross-memory attach.
