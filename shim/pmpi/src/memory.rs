//! `MPI_Alloc_mem` and `MPI_Free_mem`.

use std::ptr::NonNull;

use rsrdma_abi::{Aint, Info, SUCCESS};
use rsrdma_shim::{
    alloc_mem, library,
    parameters::kind::{Alignment, Kind},
};

use crate::{attributes::value_in, export::exports, pages};

/// The alignment that `info` asks for, unless it has another key, which may ask for a special kind of memory.
///
/// # Safety
/// `info` must be an info object, or null.
unsafe fn alignment(info: Info) -> Option<usize> {
    let mut keys = 0;
    // SAFETY: the caller's promise.
    unsafe {
        if info != library().handles.info_null {
            (library().calls.info_get_nkeys)(info, &mut keys);
        }
        match keys {
            0 => Some(align_of::<libc::max_align_t>()),
            1 => Alignment.parse(&value_in(info, c"mpi_minimum_memory_alignment").ok()??),
            _ => None,
        }
    }
}

exports! {
    Alloc_mem(size: Aint, info: Info, base: *mut NonNull<u8>) |original| {
        let is_ours = alloc_mem::is_serving() && size > 0 && !base.is_null();
        pages::cover_new_objects();
        let align = is_ours.then(|| alignment(Info(library().abi.handle(info.0)))).flatten();
        match align.and_then(|align| alloc_mem::allocate(size as usize, align)) {
            Some(block) => {
                base.write(block);
                SUCCESS
            }
            None => original(size, info, base),
        }
    };

    Free_mem(base: Option<NonNull<u8>>) |original|
        if base.is_some_and(|base| alloc_mem::free(base)) { SUCCESS } else { original(base) };
}
