//! The symbols that the component uses of Open MPI beyond `mpi.h`.
//!
//! `face`, `objects`, `selection`, `subscriptions`, `traffic` and `variables` wrap them, by subject.

use std::{
    ffi::{c_char, c_int, c_void},
    ptr::NonNull,
    sync::atomic::{AtomicBool, AtomicI32},
};

use rsrdma_abi::{Aint, Datatype, MissingSymbol, Request, Symbols, Win, functions};

use crate::abi::{self, Class, Header, InfoSubscriber, Object, ProgressHook, Reader};

pub type Text = *const c_char;
type Unused = *const c_void;

functions! {
    Functions {
        progress_register = opal_progress_register(ProgressHook);
        progress_unregister = opal_progress_unregister(ProgressHook);
        type_arguments = ompi_datatype_get_args(Datatype, c_int, *mut c_int, *mut c_int, *mut c_int, *mut Aint, *mut c_int, *mut Datatype, *mut c_int);
        subscribe = opal_infosubscribe_subscribe(Win, Text, Text, InfoSubscriber);
        register = mca_base_var_register(Text, Text, Text, Text, Text, c_int, Unused, c_int, c_int, c_int, c_int, *mut Text);
        register_own = mca_base_component_var_register(*const Header, Text, Text, c_int, Unused, c_int, c_int, c_int, c_int, *mut Text);
        find = mca_base_var_find_by_name(Text, *mut c_int);
        value = mca_base_var_get_value(c_int, *mut *const Text, *mut c_int, *mut Text);
        register_counter = mca_base_component_pvar_register(*const Header, Text, Text, c_int, c_int, c_int, Unused, c_int, c_int, Reader, Unused, Unused, Unused);
    }
}

/// Open MPI's private functions and objects.
pub struct Internals {
    pub functions: Functions,
    pub progress: unsafe extern "C" fn(),
    pub module_offset: usize,
    pub has_plain_objects: bool,
    pub finished_request: Request,
    pub pml: NonNull<c_void>,
    pub communicator_class: NonNull<Class>,
    pub request_class: NonNull<Class>,
    pub subscriber_class: NonNull<Class>,
    pub list_class: NonNull<Class>,
    pub uses_threads: &'static AtomicBool,
    /// How many sessions are open, counting that of `MPI_Init`. 4.1 has none.
    pub sessions: Option<&'static AtomicI32>,
}

// SAFETY: the pointers are to Open MPI's global objects, which any thread may read.
unsafe impl Send for Internals {}
// SAFETY: as for `Send`.
unsafe impl Sync for Internals {}

impl Internals {
    pub fn resolve(from: Symbols) -> Result<Self, MissingSymbol> {
        // SAFETY: each symbol has the type that it is read as, and is never unloaded.
        unsafe {
            let size_of_class =
                |name| Ok(from.object(name)?.cast::<Class>().as_ref().instance_size);
            Ok(Self {
                functions: Functions::resolve(from)?,
                progress: from.function("opal_progress")?,
                module_offset: size_of_class("ompi_win_t_class")? - abi::MODULE_BEFORE_END,
                has_plain_objects: size_of_class("opal_object_t_class")? == size_of::<Object>(),
                finished_request: Request(
                    from.object("ompi_request_empty")?.as_ptr().expose_provenance(),
                ),
                pml: from.object("mca_pml")?,
                communicator_class: from.object("ompi_communicator_t_class")?.cast(),
                request_class: from.object("ompi_request_t_class")?.cast(),
                subscriber_class: from.object("opal_infosubscriber_t_class")?.cast(),
                list_class: from.object("opal_list_t_class")?.cast(),
                uses_threads: from.object("opal_uses_threads")?.cast().as_ref(),
                sessions: from
                    .object("ompi_instance_count")
                    .ok()
                    .map(|count| count.cast().as_ref()),
            })
        }
    }
}
