//! The calling thread's frames, and whose code an address is in.

use std::{
    ffi::{OsStr, c_int, c_void},
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::Mutex,
};

use rsrdma_abi::{is_part_of_mpi, loader};

use crate::lock;

#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Checker,
    /// MPI, the engine, or a transport.
    Mpi,
    /// The C library or the dynamic loader.
    System,
    Program,
}

/// Whether a library's file has a name that starts in one of these ways.
pub fn is_named(path: &[u8], starts: &[&str]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    starts.iter().any(|start| name.starts_with(start.as_bytes()))
}

pub fn owner(address: usize) -> Owner {
    static KNOWN: Mutex<Vec<(Range<usize>, Owner)>> = Mutex::new(Vec::new());
    if let Some(&(_, owner)) = lock(&KNOWN).iter().find(|(code, _)| code.contains(&address)) {
        return owner;
    }
    let found = loader::find_map(|object| {
        let (code, path) = (object.segment_at(address)?, object.path().to_bytes());
        let is_transport =
            is_named(path, &["librsrdma.", "libfabric.", "libuct", "libucp", "libucs"]);
        let owner = match () {
            () if code.contains(&(owner as *const ()).addr()) => Owner::Checker,
            () if is_transport || is_part_of_mpi(Path::new(OsStr::from_bytes(path))) => Owner::Mpi,
            () if is_named(path, &["libc.so", "libc-", "ld-"]) => Owner::System,
            () => Owner::Program,
        };
        Some((code, owner))
    });
    lock(&KNOWN).extend(found.clone());
    found.map_or(Owner::Program, |(_, owner)| owner)
}

/// A function that has called another.
pub struct Frame {
    pub owner: Owner,
    /// Where its own data starts. The address that its callee returns to lies just below.
    pub stack_pointer: usize,
}

unsafe extern "C" {
    fn _Unwind_Backtrace(
        step: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        state: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
}

/// Gives `visit` the frames outside the checker, from here outwards, until it has an answer.
pub fn find<T>(mut visit: impl FnMut(Frame) -> Option<T>) -> Option<T> {
    type Visitor<'a> = &'a mut dyn FnMut(usize, usize) -> bool;
    unsafe extern "C" fn step(frame: *mut c_void, state: *mut c_void) -> c_int {
        const END_OF_STACK: c_int = 5;
        // SAFETY: the unwinder passes its own frame, and the argument below.
        let is_over =
            unsafe { (*state.cast::<Visitor<'_>>())(_Unwind_GetIP(frame), _Unwind_GetCFA(frame)) };
        if is_over { END_OF_STACK } else { 0 }
    }
    let mut answer = None;
    let mut visitor: Visitor<'_> = &mut |address, stack_pointer| {
        let owner = Some(address).filter(|&address| address != 0).map(owner);
        answer = owner
            .filter(|&owner| owner != Owner::Checker)
            .and_then(|owner| visit(Frame { owner, stack_pointer }));
        answer.is_some()
    };
    // SAFETY: `step` takes its state for a `Visitor`, which outlives the walk.
    unsafe { _Unwind_Backtrace(step, (&raw mut visitor).cast()) };
    answer
}

/// Whether an instruction runs on behalf of MPI, within a call that the checker does not stand before.
pub fn is_within_mpi(instruction: usize) -> bool {
    let first_not_system =
        || find(|frame| Some(frame.owner).filter(|&owner| owner != Owner::System));
    match owner(instruction) {
        Owner::System => first_not_system() == Some(Owner::Mpi),
        owner => owner == Owner::Mpi,
    }
}

/// What is wrong with these addresses of the calling thread's stack as one variable of its callers.
pub fn fault_of_variable(bytes: Range<usize>) -> Option<&'static str> {
    let mut is_first = true;
    find(|Frame { owner, stack_pointer }| {
        if owner == Owner::Mpi {
            return None;
        }
        if std::mem::take(&mut is_first) {
            return (bytes.start < stack_pointer)
                .then_some(Some("is on the stack of a function that has returned"));
        }
        // Elsewhere a return address lies within its callee's frame, but no variable spans two frames either.
        let spans = bytes.start < stack_pointer && bytes.end > stack_pointer;
        (bytes.start < stack_pointer)
            .then_some(spans.then_some("reaches beyond its function's part of the stack"))
    })?
}
