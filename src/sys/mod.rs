//! The C side: constants, error codes, and ending the job.

pub mod engine;
#[cfg(feature = "engine")]
pub mod mca;
#[cfg(feature = "engine")]
pub mod preload;

use std::{
    ffi::{CString, c_int},
    fmt::Display,
    io::Write,
    mem::MaybeUninit,
    os::unix::fs::FileTypeExt,
};

use mpi::{topology::SimpleCommunicator, traits::Communicator};
use mpi_sys::{MPI_Info, MPI_Op};

use crate::{Error, ErrorKind, Result, Threading};

// Defined in constants.c.
unsafe extern "C" {
    #[link_name = "rsrdma_mpi_replace"]
    pub safe static REPLACE: MPI_Op;
    #[link_name = "rsrdma_mpi_no_op"]
    pub safe static NO_OP: MPI_Op;
    #[link_name = "rsrdma_mpi_lock_shared"]
    pub safe static LOCK_SHARED: c_int;
    #[link_name = "rsrdma_mpi_lock_exclusive"]
    pub safe static LOCK_EXCLUSIVE: c_int;
    #[link_name = "rsrdma_mpi_mode_nocheck"]
    pub safe static MODE_NOCHECK: c_int;
    #[link_name = "rsrdma_mpi_mode_noprecede"]
    pub safe static MODE_NOPRECEDE: c_int;
    #[link_name = "rsrdma_mpi_mode_nosucceed"]
    pub safe static MODE_NOSUCCEED: c_int;
    #[link_name = "rsrdma_mpi_max_error_string"]
    safe static MAX_ERROR_STRING: c_int;
}

/// Calls an MPI function, and turns its code into a `Result` that names it.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::sys::check(stringify!($function), mpi_sys::$function($($argument),*))
    };
}
pub(crate) use call;

#[inline(always)]
pub fn check(call: &'static str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(out_of_line(move || failure(call, code))) }
}

fn failure(call: &'static str, code: c_int) -> Error {
    let (mut text, mut len) = (vec![0_u8; MAX_ERROR_STRING as usize], 0);
    // SAFETY: the buffer has the length that MPI asks for.
    unsafe { mpi_sys::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    let message = String::from_utf8_lossy(&text[..len as usize]).into_owned();
    ErrorKind::Mpi { call, code, message }.into()
}

/// For calls after whose failure nobody knows what MPI or a peer may still write.
#[inline(always)]
pub fn or_abort(result: Result<()>) {
    if let Err(error) = result {
        out_of_line(move || abort(error))
    }
}

/// Ends every rank, with the status of a Rust panic.
#[cold]
pub fn abort(reason: impl Display) -> ! {
    warn(format_args!("{reason}; aborting the job"));
    await_stderr();
    SimpleCommunicator::world().abort(101)
}

/// Gives the launcher up to a second to read our last words. MPICH's drops what it has not read by the abort.
fn await_stderr() {
    let is_pipe = std::fs::metadata("/proc/self/fd/2").is_ok_and(|file| file.file_type().is_fifo());
    for _ in (0..1000).take_while(|_| is_pipe) {
        let mut unread: c_int = 0;
        // SAFETY: the call writes only the count.
        if unsafe { libc::ioctl(libc::STDERR_FILENO, libc::FIONREAD, &mut unread) } != 0
            || unread == 0
        {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

pub fn warn(message: impl Display) {
    let line = format!("rsrdma: rank {}: {message}\n", SimpleCommunicator::world().rank());
    // `eprintln!` could panic, and would interleave with other ranks' lines.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Fails unless this thread may call MPI whenever it likes.
pub fn check_thread() -> Result<()> {
    let mut is_main = 0;
    // SAFETY: any thread may make this call, at any thread level.
    unsafe { call!(MPI_Is_thread_main(&mut is_main)) }?;
    if is_main == 0 { check_thread_multiple() } else { Ok(()) }
}

/// Fails unless every thread may.
pub fn check_thread_multiple() -> Result<()> {
    match mpi::environment::threading_support() {
        Threading::Multiple => Ok(()),
        level => Err(ErrorKind::Threading(level).into()),
    }
}

/// An `MPI_Info` of this crate's own.
pub struct Info(pub MPI_Info);

impl Info {
    pub fn new(entries: &[(&str, String)]) -> Self {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: the call writes the handle when it succeeds.
        let info = Self(unsafe {
            or_abort(call!(MPI_Info_create(raw.as_mut_ptr())));
            raw.assume_init()
        });
        for (key, value) in entries {
            let [key, value] =
                [key, value.as_str()].map(|text| CString::new(text).expect("hints hold no NUL"));
            // SAFETY: the handle is live, and both strings are terminated.
            or_abort(unsafe { call!(MPI_Info_set(info.0, key.as_ptr(), value.as_ptr())) });
        }
        info
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the handle is live and ours.
        unsafe { mpi_sys::MPI_Info_free(&mut self.0) };
    }
}

/// Runs a rare step that does not panic. The C ABI tells the compiler so, and the caller's values can
/// then stay in registers.
#[cold]
#[inline(never)]
pub extern "C" fn out_of_line<R>(step: impl FnOnce() -> R) -> R {
    step()
}
