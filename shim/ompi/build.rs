//! Links the component the way that Open MPI and `rsrdma.h` expect.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // `rsrdma.h` finds the loaded component by this name, wherever its file is.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,mca_osc_rsrdma.so");
    // Open MPI unloads components in `MPI_Finalize`, while it still holds our callbacks and the
    // application may still hold our memory.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
