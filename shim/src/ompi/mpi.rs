//! The part of Open MPI's `mpi.h` that the component uses. It is the same in every series.

#![allow(missing_docs, reason = "these are MPI's names")]

use std::ffi::{c_char, c_int, c_void};

macro_rules! handles {
    ($($name:ident)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub *mut c_void);

        // SAFETY: a handle only names an object; MPI's thread level says who may use it.
        unsafe impl Send for $name {}
        // SAFETY: as for `Send`.
        unsafe impl Sync for $name {}

        impl $name {
            /// Room for a call's result. It is not MPI's null handle.
            pub const UNSET: Self = Self(std::ptr::null_mut());
        }
    )*};
}
handles!(Comm Datatype Errhandler Group Info Op Request Win);

pub type Aint = isize;
pub type Count = i64;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Status {
    pub source: c_int,
    pub tag: c_int,
    pub error: c_int,
    pub cancelled: c_int,
    pub count: usize,
}

pub type CopyAttr<Object> =
    unsafe extern "C" fn(Object, c_int, *mut c_void, *mut c_void, *mut c_void, *mut c_int) -> c_int;
pub type DeleteAttr<Object> =
    unsafe extern "C" fn(Object, c_int, *mut c_void, *mut c_void) -> c_int;
pub type GrequestQuery = unsafe extern "C" fn(*mut c_void, *mut Status) -> c_int;
pub type GrequestFree = unsafe extern "C" fn(*mut c_void) -> c_int;
pub type GrequestCancel = unsafe extern "C" fn(*mut c_void, c_int) -> c_int;

constants! {
    "MPI_":
    SUCCESS = 0,
    ERR_COUNT = 2,
    ERR_TYPE = 3,
    ERR_RANK = 6,
    ERR_GROUP = 9,
    ERR_OP = 10,
    ERR_ARG = 13,
    ERR_OTHER = 16,
    ERR_INTERN = 17,
    ERR_DISP = 26,
    ERR_LOCKTYPE = 37,
    ERR_NO_MEM = 39,
    ERR_RMA_SYNC = 47,
    ERR_UNSUPPORTED_OPERATION = 52,
    ERR_WIN = 53,
    ERR_RMA_RANGE = 68,
    ERR_RMA_ATTACH = 69,
    ERR_RMA_FLAVOR = 70,
    ERR_RMA_SHARED = 71,
    ANY_SOURCE = -1,
    ANY_TAG = -1,
    PROC_NULL = -2,
    UNDEFINED = -32766,
    MAX_LIBRARY_VERSION_STRING = 256,
    MODE_NOCHECK = 1,
    MODE_NOSUCCEED = 16,
    LOCK_EXCLUSIVE = 1,
    LOCK_SHARED = 2,
    WIN_FLAVOR_CREATE = 1,
    WIN_FLAVOR_ALLOCATE = 2,
    WIN_FLAVOR_DYNAMIC = 3,
    WIN_FLAVOR_SHARED = 4,
    WIN_UNIFIED = 0,
    ORDER_C = 0,
    DISTRIBUTE_BLOCK = 0,
    DISTRIBUTE_CYCLIC = 1,
    DISTRIBUTE_NONE = 2,
    DISTRIBUTE_DFLT_DARG = -1,
    COMBINER_NAMED = 0,
    COMBINER_DUP = 1,
    COMBINER_CONTIGUOUS = 2,
    COMBINER_VECTOR = 3,
    COMBINER_HVECTOR = 5,
    COMBINER_INDEXED = 6,
    COMBINER_HINDEXED = 8,
    COMBINER_INDEXED_BLOCK = 9,
    COMBINER_STRUCT = 11,
    COMBINER_SUBARRAY = 12,
    COMBINER_DARRAY = 13,
    COMBINER_F90_REAL = 14,
    COMBINER_F90_COMPLEX = 15,
    COMBINER_F90_INTEGER = 16,
    COMBINER_RESIZED = 17,
    COMBINER_HINDEXED_BLOCK = 18,
}

functions! {
    /// The MPI calls that every series has. Profiling tools do not see them.
    Calls {
        initialized = PMPI_Initialized(*mut c_int);
        finalized = PMPI_Finalized(*mut c_int);
        allgather = PMPI_Allgather(*const c_void, c_int, Datatype, *mut c_void, c_int, Datatype, Comm);
        allreduce = PMPI_Allreduce(*const c_void, *mut c_void, c_int, Datatype, Op, Comm);
        comm_create = PMPI_Comm_create(Comm, Group, *mut Comm);
        comm_free = PMPI_Comm_free(*mut Comm);
        comm_rank = PMPI_Comm_rank(Comm, *mut c_int);
        comm_size = PMPI_Comm_size(Comm, *mut c_int);
        comm_group = PMPI_Comm_group(Comm, *mut Group);
        comm_create_keyval = PMPI_Comm_create_keyval(CopyAttr<Comm>, DeleteAttr<Comm>, *mut c_int, *mut c_void);
        comm_free_keyval = PMPI_Comm_free_keyval(*mut c_int);
        comm_set_attr = PMPI_Comm_set_attr(Comm, c_int, *mut c_void);
        comm_get_errhandler = PMPI_Comm_get_errhandler(Comm, *mut Errhandler);
        win_get_errhandler = PMPI_Win_get_errhandler(Win, *mut Errhandler);
        win_call_errhandler = PMPI_Win_call_errhandler(Win, c_int);
        win_get_name = PMPI_Win_get_name(Win, *mut c_char, *mut c_int);
        win_set_info = PMPI_Win_set_info(Win, Info);
        info_create = PMPI_Info_create(*mut Info);
        info_set = PMPI_Info_set(Info, *const c_char, *const c_char);
        info_free = PMPI_Info_free(*mut Info);
        errhandler_free = PMPI_Errhandler_free(*mut Errhandler);
        group_size = PMPI_Group_size(Group, *mut c_int);
        group_incl = PMPI_Group_incl(Group, c_int, *const c_int, *mut Group);
        group_free = PMPI_Group_free(*mut Group);
        group_translate_ranks = PMPI_Group_translate_ranks(Group, c_int, *const c_int, Group, *mut c_int);
        grequest_start = PMPI_Grequest_start(GrequestQuery, GrequestFree, GrequestCancel, *mut c_void, *mut Request);
        grequest_complete = PMPI_Grequest_complete(Request);
        type_get_envelope = PMPI_Type_get_envelope(Datatype, *mut c_int, *mut c_int, *mut c_int, *mut c_int);
        type_get_extent = PMPI_Type_get_extent(Datatype, *mut Aint, *mut Aint);
        type_get_name = PMPI_Type_get_name(Datatype, *mut c_char, *mut c_int);
        type_size_x = PMPI_Type_size_x(Datatype, *mut Count);
        type_free = PMPI_Type_free(*mut Datatype);
        type_create_keyval = PMPI_Type_create_keyval(CopyAttr<Datatype>, DeleteAttr<Datatype>, *mut c_int, *mut c_void);
        type_free_keyval = PMPI_Type_free_keyval(*mut c_int);
        type_set_attr = PMPI_Type_set_attr(Datatype, c_int, *mut c_void);
    }
}

functions! {
    /// The large-count calls of 6.0, the only ones that can describe a large-count datatype.
    LargeCountCalls {
        type_get_envelope = PMPI_Type_get_envelope_c(Datatype, *mut Count, *mut Count, *mut Count, *mut Count, *mut c_int);
        type_get_contents = PMPI_Type_get_contents_c(Datatype, Count, Count, Count, Count, *mut c_int, *mut Aint, *mut Count, *mut Datatype);
    }
}
