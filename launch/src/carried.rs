//! The shared libraries that `build.rs` has built.

/// A shared library inside this executable.
pub struct Carried {
    /// The name of its file.
    pub name: &'static str,
    /// Its contents.
    pub bytes: &'static [u8],
}

macro_rules! carried {
    ($name:literal) => {
        Carried { name: $name, bytes: include_bytes!(concat!(env!("OUT_DIR"), "/", $name)) }
    };
}

/// Open MPI's osc and mpool components.
pub static COMPONENT: Carried = carried!("mca_osc_rsrdma.so");

/// The library that serves every other MPI, by defining its one-sided calls.
pub static PRELOADED: Carried = carried!("librsrdma.so");

/// The checker of `rsrdma exec --check`.
pub static CHECKER: Carried = carried!("librsrdma.check.so");

/// The allocator of `rsrdma exec --share-heap`.
pub static SHARE_HEAP: Carried = carried!("share_heap.so");

/// The name under which Open MPI looks for the mpool component. It must be a link to [`COMPONENT`]: a
/// copy would be loaded apart, with a heap of its own.
pub const MPOOL_FILE: &str = "mca_mpool_rsrdma.so";
