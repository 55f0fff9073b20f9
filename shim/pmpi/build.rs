//! Links the library the way that `rsrdma.h` expects.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The header finds the loaded library by this name, wherever its file is.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librsrdma.so");
    // Loaded after MPI, it must still get its own functions where it takes their addresses.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    // MPI holds our callbacks, and the application our memory.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
