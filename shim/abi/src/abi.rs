//! What sets one ABI apart from another.

use std::ffi::c_int;

use crate::handles::Status;

/// `MPI_SUCCESS`, in every ABI.
pub const SUCCESS: c_int = 0;

macro_rules! constants {
    ($($name:ident)*) => {
        /// The `int` constants of `mpi.h`, each without `MPI_`.
        #[derive(Clone, Copy, Debug)]
        #[allow(missing_docs, reason = "these are MPI's names")]
        pub struct Constants {
            $(pub $name: c_int,)*
        }

        impl Constants {
            /// Each with its name in lower case, to be checked against the real headers.
            pub fn all(&self) -> Vec<(&'static str, c_int)> {
                vec![$((stringify!($name), self.$name)),*]
            }
        }
    };
}

constants! {
    err_arg err_assert err_buffer err_comm err_count err_disp err_group err_intern err_locktype err_no_mem
    err_op err_other err_rank err_rma_attach err_rma_flavor err_rma_range err_rma_shared err_rma_sync err_size
    err_type err_unsupported_operation err_win
    any_source any_tag proc_null undefined comm_type_shared thread_single thread_multiple
    mode_nocheck mode_nostore mode_noput mode_noprecede mode_nosucceed lock_exclusive lock_shared
    win_flavor_create win_flavor_allocate win_flavor_dynamic win_flavor_shared win_unified
    win_base win_size win_disp_unit win_create_flavor win_model
    order_c distribute_block distribute_cyclic distribute_none distribute_dflt_darg
    combiner_named combiner_dup combiner_contiguous combiner_vector combiner_hvector combiner_indexed
    combiner_hindexed combiner_indexed_block combiner_hindexed_block combiner_struct combiner_subarray
    combiner_darray combiner_f90_real combiner_f90_complex combiner_f90_integer combiner_resized
}

/// The values of one family of MPI libraries.
#[derive(Debug)]
pub struct Abi {
    /// Its name, for users.
    pub name: &'static str,
    /// Its constants.
    pub constants: Constants,
    /// The bits of a word that a handle has.
    pub handle_mask: usize,
    /// The predefined handles that are constants, by their names in C.
    pub handles: &'static [(&'static str, usize)],
    /// The length of a status in `int`s.
    pub status_len: usize,
    /// Which of those is the source. The tag and the error follow it.
    pub status_source: usize,
    /// `MPI_STATUS_IGNORE`.
    pub status_ignore: usize,
    /// What Fortran adds to the key of a predefined attribute.
    pub fortran_key_offset: c_int,
    /// Whether a failed generalized request goes to the handler of `MPI_COMM_SELF`, and not only to the world's.
    pub raises_on_self: bool,
    /// Whether a key of attributes that is still held keeps `MPI_Finalize` from finishing. Such a library goes on
    /// accepting a freed key for as long as an attribute has it.
    pub keys_delay_finalize: bool,
}

/// Makes [`Abi::handles`].
macro_rules! handles {
    ($($name:ident = $value:literal,)*) => { &[$((stringify!($name), $value)),*] };
}
pub(crate) use handles;

impl Abi {
    /// The handle in an argument. Beside a 32-bit one, a register or a stack slot may hold anything.
    #[inline]
    pub fn handle(&self, argument: usize) -> usize {
        argument & self.handle_mask
    }

    /// The bytes of a handle in memory.
    #[inline]
    pub fn handle_size(&self) -> usize {
        if self.handle_mask == usize::MAX { size_of::<usize>() } else { size_of::<u32>() }
    }

    /// Reads an item of an array of the library's own handles.
    ///
    /// # Safety
    /// The array must have that item.
    #[inline]
    pub unsafe fn read_handle<T>(&self, array: *const T, index: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe {
            match self.handle_size() {
                4 => array.cast::<u32>().add(index).read() as usize,
                _ => array.cast::<usize>().add(index).read(),
            }
        }
    }

    /// Writes an item of such an array.
    ///
    /// # Safety
    /// The array must have that item.
    #[inline]
    pub unsafe fn write_handle<T>(&self, array: *mut T, index: usize, handle: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.handle_size() {
                4 => array.cast::<u32>().add(index).write(handle as u32),
                _ => array.cast::<usize>().add(index).write(handle),
            }
        }
    }

    /// The predefined handle of this name, if it is a constant.
    pub fn constant_handle(&self, name: &str) -> Option<usize> {
        self.handles.iter().find(|(known, _)| *known == name).map(|&(_, handle)| handle)
    }

    /// Writes the status of an operation that is no message.
    ///
    /// # Safety
    /// `status` must have room for one of the library's.
    pub unsafe fn write_empty_status(&self, status: *mut Status, error: c_int) {
        let (fields, constants) = (status.cast::<c_int>(), &self.constants);
        // SAFETY: the caller's promise.
        unsafe {
            fields.write_bytes(0, self.status_len);
            let public = fields.add(self.status_source).cast::<[c_int; 3]>();
            public.write([constants.any_source, constants.any_tag, error]);
        }
    }
}
