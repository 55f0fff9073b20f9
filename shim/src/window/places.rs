//! Where the program made each window, and where it is calling from, for errors and stalls.

use std::sync::Mutex;

use rsrdma_abi::Win;
use rsrdma_source::Stack;
use slab::Slab;

use crate::{mutex::lock, runtime};

/// A message shows up to three frames. It looks at more, since some may be wrappers, but every window pays for its own.
const SHOWN: usize = 3;
const WINDOW_DEPTH: usize = 4;
const CALL_DEPTH: usize = 16;

/// It is apart from the windows, since a rank can stall while one is being made or freed.
static STACKS: Mutex<Slab<(Win, Stack)>> = Mutex::new(Slab::new());

/// Keeps where one window was made.
pub(super) struct MadeAt(usize);

impl MadeAt {
    /// Notes that this thread is making `win`.
    pub fn capture(win: Win) -> Self {
        let stack = Stack::capture(WINDOW_DEPTH);
        Self(lock(&STACKS).insert((win, stack)))
    }
}

impl Drop for MadeAt {
    fn drop(&mut self) {
        lock(&STACKS).remove(self.0);
    }
}

/// Such as `on the window "halo" made in main (a.c:8); called in main (a.c:20)`. It reads the program's files.
///
/// # Safety
/// `win` must be a window, or unset.
pub(crate) unsafe fn describe_call_on(win: Win) -> String {
    // SAFETY: the caller's promise.
    let name = unsafe { runtime::name_of(win) };
    let stack = lock(&STACKS).iter().find(|(_, it)| it.0 == win).map(|(_, it)| it.1.clone());
    let window = match (&*name, stack.as_ref().and_then(place)) {
        ("", None) => "a window with no name".into(),
        ("", Some(place)) => format!("the window made in {place}"),
        (name, None) => format!("the window {name:?}"),
        (name, Some(place)) => format!("the window {name:?} made in {place}"),
    };
    format!("on {window}{}", describe_caller())
}

/// The end of a message, such as `; called in main (a.c:20)`. It is empty on a thread of our own.
pub fn describe_caller() -> String {
    let stack = (!runtime::is_outside_mpi()).then(|| Stack::capture(CALL_DEPTH));
    stack.as_ref().and_then(place).map_or(String::new(), |place| format!("; called in {place}"))
}

fn place(stack: &Stack) -> Option<String> {
    let frames: Vec<_> = stack.names().iter().take(SHOWN).map(ToString::to_string).collect();
    (!frames.is_empty()).then(|| frames.join(", from "))
}
