//! Links the library so that its signal handlers can rely on it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // A handler must not wait for the dynamic loader, and threads hold our callbacks to the end.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,now,-z,nodelete");
}
