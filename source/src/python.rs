//! The calling thread's frames of Python, read without the interpreter's lock.
//!
//! mpi4py releases that lock around MPI's calls. Taking it back could deadlock, and would let other threads run where
//! the program does not expect them to. But a thread's own frames stand still while it is in C, and they keep their
//! code and its strings alive. So this reads them in place, as `faulthandler` does, and changes no reference count.

#![allow(unsafe_code, reason = "it reads CPython's structures")]

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ops::Range,
    sync::{Mutex, OnceLock, PoisonError},
};

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use crate::PythonLine;

/// A program that generates code could have any number of lines. Those beyond so many are left out.
const MOST_LINES: usize = 1 << 16;

/// Any of CPython's structures.
type Pointer = *const c_void;

/// Offsets in the structures of one version, on a 64-bit machine.
#[derive(Clone, Copy)]
struct Layout {
    /// The pointers that lead from a thread's state to its innermost frame.
    to_frame: &'static [usize],
    previous: usize,
    code: usize,
    /// `co_filename`, which `co_name` follows.
    file: usize,
    /// The function that gives a frame's line.
    get_line: &'static CStr,
    /// If that takes code and an offset instead: the frame's last instruction, and the code's first.
    instructions: Option<(usize, usize)>,
}

impl Layout {
    /// For what `Py_GetVersion` says. Objects have other headers in a build without the lock, and until 3.13 in one
    /// with `Py_TRACE_REFS`.
    fn of(version: &str, traces_references: bool) -> Option<Self> {
        let minor: u32 = version.strip_prefix("3.")?.split('.').next()?.parse().ok()?;
        let recent = Self {
            to_frame: &[72],
            previous: 8,
            code: 0,
            file: 112,
            get_line: c"PyUnstable_InterpreterFrame_GetLine",
            instructions: None,
        };
        Some(match minor {
            _ if version.contains("free-threading") => return None,
            ..13 if traces_references => return None,
            8..=10 => Self {
                to_frame: &[24],
                previous: 24,
                code: 32,
                file: 104,
                get_line: c"PyFrame_GetLineNumber",
                instructions: None,
            },
            11 => Self {
                to_frame: &[56, 8],
                previous: 48,
                code: 32,
                file: 112,
                get_line: c"PyCode_Addr2Line",
                instructions: Some((56, 184)),
            },
            12 => Self { to_frame: &[56, 0], ..recent },
            13 | 14 => recent,
            _ => return None,
        })
    }
}

enum GetLine {
    OfFrame(unsafe extern "C" fn(Pointer) -> c_int),
    OfCode(unsafe extern "C" fn(Pointer, c_int) -> c_int, (usize, usize)),
}

/// The CPython of this process. None of these functions needs its lock.
pub(crate) struct Interpreter {
    layout: Layout,
    code_type: usize,
    is_initialized: unsafe extern "C" fn() -> c_int,
    this_thread: unsafe extern "C" fn() -> Pointer,
    get_line: GetLine,
    string_length: unsafe extern "C" fn(Pointer) -> isize,
    copy_string: unsafe extern "C" fn(Pointer, *mut u32, isize, c_int) -> *mut u32,
}

/// # Safety
/// `T` must be the type of the symbol's address.
unsafe fn symbol<T>(name: &CStr) -> Option<T> {
    // SAFETY: it only looks the name up, and the rest is the caller's promise.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// # Safety
/// The structure must have a pointer at that offset.
unsafe fn field(structure: Pointer, offset: usize) -> Option<Pointer> {
    // SAFETY: the caller's promise.
    Some(unsafe { structure.byte_add(offset).cast::<Pointer>().read() }).filter(|it| !it.is_null())
}

impl Interpreter {
    /// Whether this is the code of an interpreter.
    pub fn is_within(code: &Range<usize>) -> bool {
        // SAFETY: an address is a number.
        unsafe { symbol(c"Py_GetVersion") }.is_some_and(|address| code.contains(&address))
    }

    /// It looks only once, so ask when a frame suggests Python. A version that we do not know gives none.
    pub fn get() -> Option<&'static Self> {
        static FOUND: OnceLock<Option<Interpreter>> = OnceLock::new();
        FOUND.get_or_init(Self::find).as_ref()
    }

    fn find() -> Option<Self> {
        // SAFETY: each type is that of the declaration in Python's headers.
        unsafe {
            let version: unsafe extern "C" fn() -> *const c_char = symbol(c"Py_GetVersion")?;
            let traces_references = symbol::<usize>(c"_Py_ForgetReference").is_some();
            let layout = Layout::of(CStr::from_ptr(version()).to_str().ok()?, traces_references)?;
            Some(Self {
                layout,
                code_type: symbol(c"PyCode_Type")?,
                is_initialized: symbol(c"Py_IsInitialized")?,
                this_thread: symbol(c"PyGILState_GetThisThreadState")?,
                get_line: match layout.instructions {
                    Some(offsets) => GetLine::OfCode(symbol(layout.get_line)?, offsets),
                    None => GetLine::OfFrame(symbol(layout.get_line)?),
                },
                string_length: symbol(c"PyUnicode_GetLength")?,
                copy_string: symbol(c"PyUnicode_AsUCS4")?,
            })
        }
    }

    /// The user's lines that this thread is in, from the innermost outwards.
    pub fn lines(&self) -> impl Iterator<Item = &'static PythonLine> {
        let Layout { to_frame, previous, .. } = self.layout;
        // SAFETY: the layout is this version's, and only this thread changes its frames. An interpreter that has
        // begun to end may have freed the thread's state, but no longer counts as initialized.
        unsafe {
            let thread = ((self.is_initialized)() != 0).then(|| (self.this_thread)());
            let first = thread.filter(|thread| !thread.is_null()).and_then(|thread| {
                to_frame.iter().try_fold(thread, |structure, &offset| field(structure, offset))
            });
            std::iter::successors(first, move |&frame| field(frame, previous))
                .filter_map(|frame| self.line_of(frame))
        }
    }

    /// # Safety
    /// It must be a frame that this thread is in.
    unsafe fn line_of(&self, frame: Pointer) -> Option<&'static PythonLine> {
        const TYPE: usize = 8;
        /// From 3.14 on, a reference in a frame has flags in these bits.
        const TAG: usize = 3;
        // SAFETY: the caller's promise. A frame that marks an entry from C has another object in place of code.
        unsafe {
            let code = field(frame, self.layout.code)?.map_addr(|address| address & !TAG);
            if code.is_null() || field(code, TYPE)?.addr() != self.code_type {
                return None;
            }
            let line = match self.get_line {
                GetLine::OfFrame(get) => get(frame),
                GetLine::OfCode(get, (last, first)) => {
                    get(code, field(frame, last)?.addr().wrapping_sub(code.addr() + first) as c_int)
                }
            };
            let mut key = Key::new();
            key.push(u32::try_from(line).ok().filter(|&line| line > 0)?);
            self.append(field(code, self.layout.file)?, &mut key);
            key.push(SEPARATOR);
            self.append(field(code, self.layout.file + size_of::<Pointer>())?, &mut key);
            intern(&key)
        }
    }

    /// # Safety
    /// It must be a string.
    unsafe fn append(&self, string: Pointer, key: &mut Key) {
        // SAFETY: the caller's promise. With room for all of it, neither call can raise an exception.
        unsafe {
            let (start, length) = (key.len(), (self.string_length)(string));
            key.resize(start + length as usize, 0);
            (self.copy_string)(string, key[start..].as_mut_ptr(), length, 0);
        }
    }
}

/// The line's number, and the characters of its file and its function. Code may be freed, so its address will not do.
type Key = SmallVec<[u32; 256]>;
const SEPARATOR: u32 = u32::MAX;

/// The one copy of a line, if it is the user's.
fn intern(key: &[u32]) -> Option<&'static PythonLine> {
    type Lines = FxHashMap<Box<[u32]>, Option<&'static PythonLine>>;
    static LINES: Mutex<Lines> = Mutex::new(Lines::with_hasher(FxBuildHasher));
    let mut lines = LINES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&known) = lines.get(key) {
        return known;
    }
    if lines.len() >= MOST_LINES {
        return None;
    }
    let character = |&code: &u32| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER);
    let mut texts =
        key[1..].split(|&code| code == SEPARATOR).map(|text| text.iter().map(character).collect());
    let line = PythonLine { file: texts.next()?, function: texts.next()?, line: key[0] };
    let line = is_users(&line.file).then(|| &*Box::leak(Box::new(line)));
    lines.insert(key.into(), line);
    line
}

/// The others are mpi4py's, our package's, and those that only start or wrap the user's code.
fn is_users(file: &str) -> bool {
    let (folder, name) = file.rsplit_once('/').unwrap_or(("", file));
    let is_ours = folder.ends_with("-packages/rsrdma") || folder.ends_with("python/rsrdma");
    let is_glue = file.starts_with("<frozen ") || ["<shim>", "contextlib.py"].contains(&name);
    !(is_ours || is_glue || file.contains("-packages/mpi4py/"))
}
