//! MCA parameters and MPI_T performance variables.

use std::{
    collections::LinkedList,
    ffi::{CStr, CString, c_char, c_int},
    ptr::{self, NonNull},
    sync::{Mutex, atomic::AtomicPtr},
};

use rsrdma_shim::lock;

use crate::{
    abi::{self, Header, Reader},
    internals::Text,
    library::OpenMpi,
};

/// The level at which `ompi_info` shows a variable without being asked for more.
const LEVEL_1: c_int = 0;

impl OpenMpi {
    /// Declares a component's parameter, and returns its value if somebody has set it.
    ///
    /// It is declared as a string: Open MPI reads a misspelt number as zero, and says nothing.
    ///
    /// # Safety
    /// `component` must be the header of a component that is being registered.
    pub unsafe fn declare_parameter(
        &self,
        component: *const Header,
        name: &str,
        help: &str,
        default: &str,
    ) -> Option<String> {
        let (name, help, default) = (text(name), text(help), text(default));
        // SAFETY: the strings are copied, and the storage lives for ever.
        let index = unsafe {
            (self.internals.functions.register_own)(
                component,
                name.as_ptr(),
                help.as_ptr(),
                abi::VAR_TYPE_STRING,
                ptr::null(),
                abi::VAR_BIND_NO_OBJECT,
                0,
                LEVEL_1,
                abi::VAR_SCOPE_READONLY,
                storage(default.as_ptr()),
            )
        };
        self.string_variable(index)
    }

    /// What somebody has set another component's parameter to, whether or not that one is loaded.
    pub fn foreign_parameter(&self, name: &str) -> Option<String> {
        // A variable is known by its name without its project, but set by its name with it too. So with
        // the first word as the project, this one gets the setting and leaves the name to its owner.
        let (project, rest) = name.split_once('_')?;
        let (project, rest) = (text(project), text(rest));
        // SAFETY: as in `declare_parameter`.
        let index = unsafe {
            (self.internals.functions.register)(
                project.as_ptr(),
                ptr::null(),
                ptr::null(),
                rest.as_ptr(),
                c"A stock setting that osc/rsrdma honours".as_ptr(),
                abi::VAR_TYPE_STRING,
                ptr::null(),
                abi::VAR_BIND_NO_OBJECT,
                abi::VAR_FLAG_INTERNAL,
                LEVEL_1 + 8,
                abi::VAR_SCOPE_READONLY,
                storage(ptr::null()),
            )
        };
        self.string_variable(index)
    }

    /// The parameter `osc`: the components to use, or after a `^` those not to.
    pub fn osc_selection(&self) -> Option<String> {
        let mut index = -1;
        // SAFETY: it only reads the name.
        unsafe { (self.internals.functions.find)(c"osc".as_ptr(), &mut index) };
        self.string_variable(index)
    }

    fn string_variable(&self, index: c_int) -> Option<String> {
        let (mut storage, mut source) = (ptr::null(), abi::VAR_SOURCE_DEFAULT);
        // SAFETY: a bad index is an error that writes nothing; a good one is that of a string.
        unsafe {
            (self.internals.functions.value)(index, &mut storage, &mut source, ptr::null_mut());
            let value = NonNull::new(storage.as_ref()?.cast_mut())?;
            (source != abi::VAR_SOURCE_DEFAULT)
                .then(|| CStr::from_ptr(value.as_ptr()).to_string_lossy().into_owned())
        }
    }

    /// Declares an MPI_T performance variable that only grows, of a class and a type from [`abi`].
    ///
    /// # Safety
    /// As for [`declare_parameter`](Self::declare_parameter), and `reader` must write that type.
    pub unsafe fn declare_counter(
        &self,
        component: *const Header,
        (name, help): (&str, &str),
        (class, value_type): (c_int, c_int),
        reader: Reader,
    ) {
        // SAFETY: the caller's promise; the strings are copied.
        unsafe {
            (self.internals.functions.register_counter)(
                component,
                text(name).as_ptr(),
                text(help).as_ptr(),
                LEVEL_1,
                class,
                value_type,
                ptr::null(),
                abi::VAR_BIND_NO_OBJECT,
                abi::PVAR_FLAG_READONLY | abi::PVAR_FLAG_CONTINUOUS,
                reader,
                ptr::null(),
                ptr::null(),
                ptr::null(),
            )
        };
    }
}

/// A place for Open MPI to keep a string variable in. It stays reachable, so that no checker calls it a leak.
fn storage(initial: Text) -> *mut Text {
    static PLACES: Mutex<LinkedList<AtomicPtr<c_char>>> = Mutex::new(LinkedList::new());
    let mut places = lock(&PLACES);
    places.push_back(AtomicPtr::new(initial.cast_mut()));
    places.back().expect("one was just added").as_ptr().cast()
}

fn text(ours: &str) -> CString {
    CString::new(ours).expect("our own names and texts have no NUL")
}
