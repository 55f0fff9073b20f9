//! Layouts and transfers against a type map that lists every byte.

mod layouts;
mod transfers;
mod type_map;
