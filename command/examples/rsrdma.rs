//! The `rsrdma` command, built without the Rust API and so without any MPI.

fn main() -> std::process::ExitCode {
    rsrdma_command::main()
}
