//! The tables that Open MPI and its components exchange.
