//! The `rsrdma` command. It must not name this package's library, which would link an MPI.

fn main() -> std::process::ExitCode {
    rsrdma_command::main()
}
