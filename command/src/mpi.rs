//! The MPI library, which the command loads at run time, and the calls that it makes of it.
//!
//! They go by their `MPI_` names through the global scope, as a linked program's do. So the preloaded
//! library and profiling tools see them.

use std::{
    error::Error,
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
    sync::OnceLock,
};

use rsrdma_abi::{
    Aint, Comm, Constants, Datatype, Errhandler, Group, Info, Library, MissingSymbol, Op, Request,
    Status, Symbols, Win, functions,
};

use crate::{installation, launcher::Launcher};

type In = *const c_void;
type Out = *mut c_void;

functions! {
    /// The calls on a window. Whatever times them keeps a copy, so that a call costs one load, as when linked.
    #[derive(Clone, Copy)]
    WindowCalls {
        put = MPI_Put(In, c_int, Datatype, c_int, Aint, c_int, Datatype, Win);
        get = MPI_Get(Out, c_int, Datatype, c_int, Aint, c_int, Datatype, Win);
        rput = MPI_Rput(In, c_int, Datatype, c_int, Aint, c_int, Datatype, Win, *mut Request);
        rget = MPI_Rget(Out, c_int, Datatype, c_int, Aint, c_int, Datatype, Win, *mut Request);
        accumulate = MPI_Accumulate(In, c_int, Datatype, c_int, Aint, c_int, Datatype, Op, Win);
        get_accumulate = MPI_Get_accumulate(In, c_int, Datatype, Out, c_int, Datatype, c_int, Aint, c_int, Datatype, Op, Win);
        fetch_and_op = MPI_Fetch_and_op(In, Out, Datatype, c_int, Aint, Op, Win);
        compare_and_swap = MPI_Compare_and_swap(In, In, Out, Datatype, c_int, Aint, Win);
        lock = MPI_Win_lock(c_int, c_int, c_int, Win);
        unlock = MPI_Win_unlock(c_int, Win);
        lock_all = MPI_Win_lock_all(c_int, Win);
        unlock_all = MPI_Win_unlock_all(Win);
        flush = MPI_Win_flush(c_int, Win);
        flush_local = MPI_Win_flush_local(c_int, Win);
        flush_all = MPI_Win_flush_all(Win);
        flush_local_all = MPI_Win_flush_local_all(Win);
        sync = MPI_Win_sync(Win);
        fence = MPI_Win_fence(c_int, Win);
        post = MPI_Win_post(Group, c_int, Win);
        start = MPI_Win_start(Group, c_int, Win);
        complete = MPI_Win_complete(Win);
        wait = MPI_Win_wait(Win);
    }
}

functions! {
    /// All other calls.
    Calls {
        init_thread = MPI_Init_thread(Out, Out, c_int, *mut c_int);
        finalize = MPI_Finalize();
        get_processor_name = MPI_Get_processor_name(*mut c_char, *mut c_int);
        comm_rank = MPI_Comm_rank(Comm, *mut c_int);
        comm_size = MPI_Comm_size(Comm, *mut c_int);
        comm_group = MPI_Comm_group(Comm, *mut Group);
        comm_set_errhandler = MPI_Comm_set_errhandler(Comm, Errhandler);
        group_incl = MPI_Group_incl(Group, c_int, *const c_int, *mut Group);
        group_free = MPI_Group_free(*mut Group);
        barrier = MPI_Barrier(Comm);
        bcast = MPI_Bcast(Out, c_int, Datatype, c_int, Comm);
        allreduce = MPI_Allreduce(In, Out, c_int, Datatype, Op, Comm);
        allgather = MPI_Allgather(In, c_int, Datatype, Out, c_int, Datatype, Comm);
        allgatherv = MPI_Allgatherv(In, c_int, Datatype, Out, *const c_int, *const c_int, Datatype, Comm);
        send = MPI_Send(In, c_int, Datatype, c_int, c_int, Comm);
        recv = MPI_Recv(Out, c_int, Datatype, c_int, c_int, Comm, *mut Status);
        iprobe = MPI_Iprobe(c_int, c_int, Comm, *mut c_int, *mut Status);
        sendrecv_replace = MPI_Sendrecv_replace(Out, c_int, Datatype, c_int, c_int, c_int, c_int, Comm, *mut Status);
        waitall = MPI_Waitall(c_int, *mut Request, *mut Status);
        info_create = MPI_Info_create(*mut Info);
        info_set = MPI_Info_set(Info, *const c_char, *const c_char);
        info_free = MPI_Info_free(*mut Info);
        type_vector = MPI_Type_vector(c_int, c_int, c_int, Datatype, *mut Datatype);
        type_create_indexed_block = MPI_Type_create_indexed_block(c_int, c_int, *const c_int, Datatype, *mut Datatype);
        type_create_subarray = MPI_Type_create_subarray(c_int, *const c_int, *const c_int, *const c_int, c_int, Datatype, *mut Datatype);
        type_commit = MPI_Type_commit(*mut Datatype);
        type_free = MPI_Type_free(*mut Datatype);
        alloc_mem = MPI_Alloc_mem(Aint, Info, Out);
        free_mem = MPI_Free_mem(Out);
        win_create = MPI_Win_create(Out, Aint, c_int, Info, Comm, *mut Win);
        win_create_dynamic = MPI_Win_create_dynamic(Info, Comm, *mut Win);
        win_allocate = MPI_Win_allocate(Aint, c_int, Info, Comm, Out, *mut Win);
        win_allocate_shared = MPI_Win_allocate_shared(Aint, c_int, Info, Comm, Out, *mut Win);
        win_shared_query = MPI_Win_shared_query(Win, c_int, *mut Aint, *mut c_int, Out);
        win_attach = MPI_Win_attach(Win, Out, Aint);
        win_set_errhandler = MPI_Win_set_errhandler(Win, Errhandler);
        win_get_name = MPI_Win_get_name(Win, *mut c_char, *mut c_int);
        win_free = MPI_Win_free(*mut Win);
    }
}

macro_rules! predefined {
    ($($field:ident = $type:ident($name:ident),)*) => {
        /// The predefined handles that the command uses.
        #[cfg_attr(not(feature = "engine"), expect(dead_code, reason = "only `info` has errors returned"))]
        pub struct Predefined {
            $(pub $field: $type,)*
        }

        impl Predefined {
            fn of(library: &Library) -> Result<Self, MissingSymbol> {
                let handle = |name| library.handle(name).ok_or_else(|| MissingSymbol(format!("for {name}")));
                Ok(Self { $($field: $type(handle(stringify!($name))?),)* })
            }
        }
    };
}

predefined! {
    float = Datatype(MPI_FLOAT),
    double = Datatype(MPI_DOUBLE),
    int16 = Datatype(MPI_INT16_T),
    int32 = Datatype(MPI_INT32_T),
    uint8 = Datatype(MPI_UINT8_T),
    uint64 = Datatype(MPI_UINT64_T),
    sum = Op(MPI_SUM),
    max = Op(MPI_MAX),
    bxor = Op(MPI_BXOR),
    replace = Op(MPI_REPLACE),
    no_op = Op(MPI_NO_OP),
    info_null = Info(MPI_INFO_NULL),
    errors_return = Errhandler(MPI_ERRORS_RETURN),
}

/// The process's MPI library.
pub struct Mpi {
    pub library: Library,
    pub constants: Constants,
    pub handles: Predefined,
    pub calls: Calls,
    pub window_calls: WindowCalls,
}

static LOADED: OnceLock<Mpi> = OnceLock::new();

/// The library that [`Mpi::load`] has loaded.
#[inline]
pub fn mpi() -> &'static Mpi {
    LOADED.get().expect("MPI is loaded before it is used")
}

impl Mpi {
    /// Loads the launcher's library, unless a preloaded tool has brought one.
    pub fn load() -> Result<&'static Self, Box<dyn Error>> {
        let library = match Library::find() {
            Ok(brought) => brought,
            Err(_) => installation::load(&installation::default_library().ok_or(
                "found no MPI library: start this command with mpiexec, or put an mpiexec on PATH",
            )?)?,
        };
        Launcher::check(library.is_open_mpi(), &library.file)?;
        let mpi = Self {
            constants: library.abi.constants,
            handles: Predefined::of(&library)?,
            calls: Calls::resolve(Symbols::global())?,
            window_calls: WindowCalls::resolve(Symbols::global())?,
            library,
        };
        Ok(LOADED.get_or_init(|| mpi))
    }

    /// `MPI_STATUS_IGNORE`, which in every ABI is `MPI_STATUSES_IGNORE` too.
    #[inline]
    pub fn no_status(&self) -> *mut Status {
        ptr::without_provenance_mut(self.library.abi.status_ignore)
    }
}

/// Converts a length to the `int` that MPI takes.
pub fn count(len: usize) -> c_int {
    c_int::try_from(len).expect("case sizes are below 2 GiB")
}

/// Reads the string that `fill` writes to a buffer longer than any of MPI's `MAX_` lengths.
pub fn text(fill: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
    let mut buffer = vec![0u8; 16 << 10];
    fill(buffer.as_mut_ptr().cast(), &mut 0);
    CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned()
}
