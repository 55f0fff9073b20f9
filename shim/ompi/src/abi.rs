//! The tables that Open MPI and its components exchange. A test holds them against the real headers.

#![allow(missing_docs, reason = "these are Open MPI's fields")]

use std::ffi::{c_char, c_int, c_void};

use rsrdma_abi::{Aint, Comm, Datatype, Group, Op, Request, Win};

/// Called by `opal_progress`. It returns how many events it handled.
pub type ProgressHook = extern "C" fn() -> c_int;

/// Is offered a value for a window's info key, and returns the one that is in effect.
pub type InfoSubscriber = unsafe extern "C" fn(Win, *const c_char, *const c_char) -> *const c_char;

/// Writes a performance variable's value to its second argument.
pub type Reader = unsafe extern "C" fn(*const c_void, *mut c_void, *mut c_void) -> c_int;

/// `OPAL_ERR_NOT_AVAILABLE`: the answer of a component that declines.
pub const NOT_AVAILABLE: c_int = -16;

/// A name and its major, minor and release numbers.
#[repr(C)]
pub struct Versioned<const N: usize> {
    pub name: [u8; N],
    pub version: [c_int; 3],
}

impl<const N: usize> Versioned<N> {
    pub const fn new(text: &str, version: [c_int; 3]) -> Self {
        let mut name = [0; N];
        name.split_at_mut(text.len()).0.copy_from_slice(text.as_bytes());
        Self { name, version }
    }
}

/// `mca_base_component_t`, with which every component starts.
#[repr(C)]
pub struct Header {
    pub mca_version: [c_int; 3],
    pub project: Versioned<16>,
    pub framework: Versioned<32>,
    pub component: Versioned<64>,
    pub open: Option<extern "C" fn() -> c_int>,
    pub close: Option<extern "C" fn() -> c_int>,
    pub query: Option<extern "C" fn() -> c_int>,
    pub register: extern "C" fn() -> c_int,
    pub flags: i32,
    pub reserved: [u8; 28],
}

impl Header {
    /// The header of a component named `rsrdma`.
    pub const fn new(
        project: &str,
        framework: Versioned<32>,
        register: extern "C" fn() -> c_int,
    ) -> Self {
        const fn number(digits: &str) -> c_int {
            match c_int::from_str_radix(digits, 10) {
                Ok(number) => number,
                Err(_) => panic!("cargo's version numbers are decimal"),
            }
        }
        let version = [
            number(env!("CARGO_PKG_VERSION_MAJOR")),
            number(env!("CARGO_PKG_VERSION_MINOR")),
            number(env!("CARGO_PKG_VERSION_PATCH")),
        ];
        Self {
            mca_version: [2, 1, 0],
            project: Versioned::new(project, [4, 1, 0]),
            framework,
            component: Versioned::new("rsrdma", version),
            open: None,
            close: None,
            query: None,
            register,
            flags: 0,
            reserved: [0; 28],
        }
    }
}

/// `mca_base_component_data_t`, which only checkpointing used.
pub type Metadata = [u32; 9];

/// `opal_info_t *`.
pub type Hints = *mut c_void;

/// `ompi_osc_base_component_t`. `Unit` is the type of a displacement unit.
#[repr(C)]
pub struct OscComponent<Unit> {
    pub header: Header,
    pub metadata: Metadata,
    pub init: extern "C" fn(progress_threads: bool, mpi_threads: bool) -> c_int,
    pub query: unsafe extern "C" fn(Win, *mut *mut u8, usize, Unit, Comm, Hints, c_int) -> c_int,
    pub select: unsafe extern "C" fn(
        Win,
        *mut *mut u8,
        usize,
        Unit,
        Comm,
        Hints,
        c_int,
        *mut c_int,
    ) -> c_int,
    pub finalize: extern "C" fn() -> c_int,
}

/// The integer types that differ between versions of the osc interface.
pub trait Widths {
    /// The interface's version.
    const VERSION: [c_int; 3];
    /// A number of elements.
    type Count: Copy + PartialEq + std::fmt::Display + TryInto<usize>;
    /// A displacement unit.
    type Unit: Copy + TryInto<usize> + TryFrom<usize>;
}

/// Those of Open MPI 4.1 and 5.0.
pub struct Narrow;

impl Widths for Narrow {
    const VERSION: [c_int; 3] = [3, 0, 0];
    type Count = c_int;
    type Unit = c_int;
}

/// Those of Open MPI 6.0.
pub struct Wide;

impl Widths for Wide {
    const VERSION: [c_int; 3] = [4, 0, 0];
    type Count = usize;
    type Unit = isize;
}

macro_rules! osc_module {
    ($($call:ident($($argument:ty),*);)*) => {
        /// `ompi_osc_base_module_t`: the calls of one window.
        #[repr(C)]
        pub struct OscModule<W: Widths> {
            $(pub $call: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        /// The calls in their order, each without `osc_`.
        pub const OSC_CALLS: [&str; 29] = [$(stringify!($call)),*];
    };
}
osc_module! {
    win_shared_query(Win, c_int, Option<&mut usize>, Option<&mut W::Unit>, Option<&mut *mut u8>);
    win_attach(Win, *mut u8, usize);
    win_detach(Win, *const u8);
    free(Win);
    put(*mut u8, W::Count, Datatype, c_int, Aint, W::Count, Datatype, Win);
    get(*mut u8, W::Count, Datatype, c_int, Aint, W::Count, Datatype, Win);
    accumulate(*mut u8, W::Count, Datatype, c_int, Aint, W::Count, Datatype, Op, Win);
    compare_and_swap(*const u8, *const u8, *mut u8, Datatype, c_int, Aint, Win);
    fetch_and_op(*mut u8, *mut u8, Datatype, c_int, Aint, Op, Win);
    get_accumulate(*mut u8, W::Count, Datatype, *mut u8, W::Count, Datatype, c_int, Aint, W::Count, Datatype, Op, Win);
    rput(*mut u8, W::Count, Datatype, c_int, Aint, W::Count, Datatype, Win, *mut Request);
    rget(*mut u8, W::Count, Datatype, c_int, Aint, W::Count, Datatype, Win, *mut Request);
    raccumulate(*mut u8, W::Count, Datatype, c_int, Aint, W::Count, Datatype, Op, Win, *mut Request);
    rget_accumulate(*mut u8, W::Count, Datatype, *mut u8, W::Count, Datatype, c_int, Aint, W::Count, Datatype, Op, Win, *mut Request);
    fence(c_int, Win);
    start(Group, c_int, Win);
    complete(Win);
    post(Group, c_int, Win);
    wait(Win);
    test(Win, Option<&mut c_int>);
    lock(c_int, c_int, c_int, Win);
    unlock(c_int, Win);
    lock_all(c_int, Win);
    unlock_all(Win);
    sync(Win);
    flush(c_int, Win);
    flush_all(Win);
    flush_local(c_int, Win);
    flush_local_all(Win);
}

/// `mca_mpool_base_component_t`.
#[repr(C)]
pub struct MpoolComponent {
    pub header: Header,
    pub metadata: Metadata,
    pub query: unsafe extern "C" fn(*const c_char, *mut c_int, *mut *const MpoolModule) -> c_int,
}

/// `mca_mpool_base_module_t`.
#[repr(C)]
pub struct MpoolModule {
    pub component: *const MpoolComponent,
    pub base: Option<extern "C" fn(*const Self) -> *mut u8>,
    pub alloc: extern "C" fn(*const Self, size: usize, align: usize, flags: u32) -> *mut u8,
    pub realloc: extern "C" fn(*const Self, *mut u8, usize) -> *mut u8,
    pub free: unsafe extern "C" fn(*const Self, *mut u8),
    /// Optional fields, which may all be zero. 4.1 has five, and later series one fewer.
    pub rest: [usize; 5],
}

// SAFETY: nobody writes a module, and it points to a static.
unsafe impl Sync for MpoolModule {}

/// `opal_class_t`.
#[repr(C)]
pub struct Class {
    pub name_and_parent: [usize; 2],
    /// Its own, without its parents'. Some classes have none.
    pub construct: Option<unsafe extern "C" fn(*mut c_void)>,
    pub destruct: Option<unsafe extern "C" fn(*mut c_void)>,
    pub depth_and_constructors: [usize; 2],
    /// The first is that of the class itself.
    pub destructors: *const std::sync::atomic::AtomicPtr<c_void>,
    pub instance_size: usize,
}

/// `opal_object_t` in any but a debug build of Open MPI.
#[repr(C)]
pub struct Object {
    pub class: *const Class,
    pub references: std::sync::atomic::AtomicI32,
}

/// How far `ompi_win_t.w_osc_module` is from the end of its struct, whose size varies.
pub const MODULE_BEFORE_END: usize = 16;

/// How far `ompi_win_t.w_group` is before `w_osc_module`.
pub const GROUP_BEFORE_MODULE: usize = 48;

/// The words of 4.1's `mca_pml_base_module_t` that have these functions.
pub const PML_ADD_COMM: usize = 4;
pub const PML_IRECV_INIT: usize = 6;

/// How many words after `pml_irecv_init` these are.
pub const PML_START: usize = 8;
pub const PML_IMRECV: usize = 11;

/// How many blocking collectives `mca_coll_base_comm_coll_t` starts with.
pub const COLLECTIVES: usize = 17;

/// How many words after `c_local_group` a communicator has `error_handler` and `c_coll`.
pub const AFTER_LOCAL_GROUP: [usize; 2] = [6, 10];
pub const AFTER_LOCAL_GROUP_4_1: [usize; 2] = [8, 11];

/// Declares `int` constants whose names in C start with a prefix.
macro_rules! constants {
    ($prefix:literal: $($name:ident = $value:expr,)*) => {
        $(pub const $name: c_int = $value;)*

        /// Every constant by its name in C, to be checked against the real headers.
        pub const CONSTANTS: &[(&str, c_int)] = &[$((concat!($prefix, stringify!($name)), $name)),*];
    };
}

constants! {
    "MCA_BASE_":
    VAR_TYPE_UNSIGNED_LONG_LONG = 3,
    VAR_TYPE_STRING = 5,
    VAR_TYPE_DOUBLE = 8,
    VAR_FLAG_INTERNAL = 1,
    VAR_SCOPE_READONLY = 1,
    VAR_SOURCE_DEFAULT = 0,
    VAR_BIND_NO_OBJECT = 0,
    PVAR_CLASS_COUNTER = 6,
    PVAR_CLASS_TIMER = 8,
    PVAR_FLAG_READONLY = 0x80,
    PVAR_FLAG_CONTINUOUS = 0x100,
}
