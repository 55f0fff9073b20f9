//! Loads the system's Open MPI for a test that is a job of its own.

pub fn load() {
    // SAFETY: it loads a library, and sets variables that only that reads, before it reads them.
    unsafe {
        libc::setenv(c"OMPI_MCA_ess_singleton_isolated".as_ptr(), c"1".as_ptr(), 1);
        libc::setenv(c"OMPI_MCA_pml".as_ptr(), c"ob1".as_ptr(), 1);
        libc::setenv(c"OMPI_MCA_btl".as_ptr(), c"self".as_ptr(), 1);
        libc::dlopen(c"libmpi.so.40".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
    }
}
