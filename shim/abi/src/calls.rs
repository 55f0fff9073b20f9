//! The calls that rsrdma makes of the library. Profiling tools do not see them.
//!
//! A place for a handle must start as zeros, and an array of handles has the library's own width.

use std::ffi::{c_char, c_int, c_void};

use crate::{
    abi::SUCCESS,
    functions,
    handles::{Aint, Comm, Count, Datatype, Errhandler, Group, Info, Op, Request, Status, Win},
};

type Word = *mut c_void;

/// Takes the object, the key, the key's state, the old value, and places for the new one and for whether to copy.
pub type CopyAttr = unsafe extern "C" fn(usize, c_int, Word, Word, Word, *mut c_int) -> c_int;
/// Takes the object, the key, the attribute's value and the key's state.
pub type DeleteAttr = unsafe extern "C" fn(usize, c_int, Word, Word) -> c_int;

/// The [`CopyAttr`] of an attribute that a duplicate does not get.
///
/// # Safety
/// The last argument must be a place for the answer.
pub unsafe extern "C" fn do_not_copy(
    _: usize,
    _: c_int,
    _: Word,
    _: Word,
    _: Word,
    copies: *mut c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { copies.write(0) };
    SUCCESS
}

type GrequestQuery = unsafe extern "C" fn(Word, *mut Status) -> c_int;
type GrequestFree = unsafe extern "C" fn(Word) -> c_int;
type GrequestCancel = unsafe extern "C" fn(Word, c_int) -> c_int;

functions! {
    /// Those of MPI 3.0.
    Calls {
        initialized = PMPI_Initialized(*mut c_int);
        finalized = PMPI_Finalized(*mut c_int);
        query_thread = PMPI_Query_thread(*mut c_int);
        allgather = PMPI_Allgather(*const c_void, c_int, Datatype, Word, c_int, Datatype, Comm);
        allreduce = PMPI_Allreduce(*const c_void, Word, c_int, Datatype, Op, Comm);
        comm_create = PMPI_Comm_create(Comm, Group, *mut Comm);
        comm_create_group = PMPI_Comm_create_group(Comm, Group, c_int, *mut Comm);
        comm_free = PMPI_Comm_free(*mut Comm);
        comm_rank = PMPI_Comm_rank(Comm, *mut c_int);
        comm_size = PMPI_Comm_size(Comm, *mut c_int);
        comm_group = PMPI_Comm_group(Comm, *mut Group);
        comm_test_inter = PMPI_Comm_test_inter(Comm, *mut c_int);
        comm_create_keyval = PMPI_Comm_create_keyval(CopyAttr, DeleteAttr, *mut c_int, Word);
        comm_free_keyval = PMPI_Comm_free_keyval(*mut c_int);
        comm_set_attr = PMPI_Comm_set_attr(Comm, c_int, Word);
        comm_get_errhandler = PMPI_Comm_get_errhandler(Comm, *mut Errhandler);
        comm_call_errhandler = PMPI_Comm_call_errhandler(Comm, c_int);
        win_get_errhandler = PMPI_Win_get_errhandler(Win, *mut Errhandler);
        win_call_errhandler = PMPI_Win_call_errhandler(Win, c_int);
        win_get_name = PMPI_Win_get_name(Win, *mut c_char, *mut c_int);
        win_set_info = PMPI_Win_set_info(Win, Info);
        info_create = PMPI_Info_create(*mut Info);
        info_get = PMPI_Info_get(Info, *const c_char, c_int, *mut c_char, *mut c_int);
        info_get_nkeys = PMPI_Info_get_nkeys(Info, *mut c_int);
        info_set = PMPI_Info_set(Info, *const c_char, *const c_char);
        info_free = PMPI_Info_free(*mut Info);
        errhandler_free = PMPI_Errhandler_free(*mut Errhandler);
        group_size = PMPI_Group_size(Group, *mut c_int);
        group_incl = PMPI_Group_incl(Group, c_int, *const c_int, *mut Group);
        group_excl = PMPI_Group_excl(Group, c_int, *const c_int, *mut Group);
        group_free = PMPI_Group_free(*mut Group);
        group_translate_ranks = PMPI_Group_translate_ranks(Group, c_int, *const c_int, Group, *mut c_int);
        grequest_start = PMPI_Grequest_start(GrequestQuery, GrequestFree, GrequestCancel, Word, *mut Request);
        grequest_complete = PMPI_Grequest_complete(Request);
        type_get_envelope = PMPI_Type_get_envelope(Datatype, *mut c_int, *mut c_int, *mut c_int, *mut c_int);
        type_get_contents = PMPI_Type_get_contents(Datatype, c_int, c_int, c_int, *mut c_int, *mut Aint, *mut Datatype);
        type_get_extent = PMPI_Type_get_extent(Datatype, *mut Aint, *mut Aint);
        type_get_name = PMPI_Type_get_name(Datatype, *mut c_char, *mut c_int);
        type_size_x = PMPI_Type_size_x(Datatype, *mut Count);
        type_free = PMPI_Type_free(*mut Datatype);
        type_create_keyval = PMPI_Type_create_keyval(CopyAttr, DeleteAttr, *mut c_int, Word);
        type_free_keyval = PMPI_Type_free_keyval(*mut c_int);
        type_set_attr = PMPI_Type_set_attr(Datatype, c_int, Word);
    }
}

functions! {
    /// Those of MPI 4.0, the only ones that can describe a large-count datatype.
    LargeCountCalls {
        type_get_envelope = PMPI_Type_get_envelope_c(Datatype, *mut Count, *mut Count, *mut Count, *mut Count, *mut c_int);
        type_get_contents = PMPI_Type_get_contents_c(Datatype, Count, Count, Count, Count, *mut c_int, *mut Aint, *mut Count, *mut Datatype);
    }
}
