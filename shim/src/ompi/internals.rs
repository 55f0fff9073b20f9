//! All that the component uses of Open MPI beyond `mpi.h`.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr::{self, NonNull},
    sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed},
};

use super::{
    Library, Series, Unsupported,
    abi::{self, Class, Header, Object},
    library::Symbols,
    mpi::{Group, Request, Win},
};

/// Called by `opal_progress`. It returns how many events it handled.
pub type ProgressHook = extern "C" fn() -> c_int;

/// Is offered a value for a window's info key, and returns the one that is in effect.
pub type InfoSubscriber = unsafe extern "C" fn(Win, *const c_char, *const c_char) -> *const c_char;

/// Writes a performance variable's value to its second argument.
pub type Reader = unsafe extern "C" fn(*const c_void, *mut c_void, *mut c_void) -> c_int;

type Text = *const c_char;
type Unused = *const c_void;

functions! {
    Functions {
        progress_register = opal_progress_register(ProgressHook);
        progress_unregister = opal_progress_unregister(ProgressHook);
        subscribe = opal_infosubscribe_subscribe(Win, Text, Text, InfoSubscriber);
        register = mca_base_var_register(Text, Text, Text, Text, Text, c_int, Unused, c_int, c_int, c_int, c_int, *mut Text);
        register_own = mca_base_component_var_register(*const Header, Text, Text, c_int, Unused, c_int, c_int, c_int, c_int, *mut Text);
        find = mca_base_var_find_by_name(Text, *mut c_int);
        value = mca_base_var_get_value(c_int, *mut *const Text, *mut c_int, *mut Text);
        register_counter = mca_base_component_pvar_register(*const Header, Text, Text, c_int, c_int, c_int, Unused, c_int, c_int, Reader, Unused, Unused, Unused);
    }
}

/// The level at which `ompi_info` shows a variable without being asked for more.
const LEVEL_1: c_int = 0;

/// Open MPI's private functions and objects.
pub(super) struct Internals {
    functions: Functions,
    progress: unsafe extern "C" fn(),
    module_offset: usize,
    has_plain_objects: bool,
    finished_request: Request,
    uses_threads: &'static AtomicBool,
    /// How many sessions are open, counting that of `MPI_Init`. 4.1 has none.
    sessions: Option<&'static AtomicI32>,
}

impl Internals {
    pub(super) fn resolve(from: Symbols) -> Result<Self, Unsupported> {
        // SAFETY: each symbol has the type that it is read as, and is never unloaded.
        unsafe {
            let size_of_class =
                |name| Ok(from.object(name)?.cast::<Class>().as_ref().instance_size);
            Ok(Self {
                functions: Functions::resolve(from)?,
                progress: from.function("opal_progress")?,
                module_offset: size_of_class("ompi_win_t_class")? - abi::MODULE_BEFORE_END,
                has_plain_objects: size_of_class("opal_object_t_class")? == size_of::<Object>(),
                finished_request: Request(from.object("ompi_request_empty")?.as_ptr()),
                uses_threads: from.object("opal_uses_threads")?.cast().as_ref(),
                sessions: from
                    .object("ompi_instance_count")
                    .ok()
                    .map(|count| count.cast().as_ref()),
            })
        }
    }
}

/// Progress, threads and the end.
impl Library {
    /// Lets all of Open MPI make progress, which includes our own hook.
    #[inline]
    pub fn progress(&self) {
        // SAFETY: it has no preconditions while MPI runs.
        unsafe { (self.internals.progress)() }
    }

    /// Makes every wait in Open MPI call `hook`. False if that fails.
    pub fn add_progress_hook(&self, hook: ProgressHook) -> bool {
        // SAFETY: the hook is never unloaded.
        unsafe { (self.internals.functions.progress_register)(hook) == 0 }
    }

    /// Undoes [`add_progress_hook`](Self::add_progress_hook).
    pub fn remove_progress_hook(&self, hook: ProgressHook) {
        // SAFETY: it only compares the pointer.
        unsafe { (self.internals.functions.progress_unregister)(hook) };
    }

    /// Whether `MPI_Init_thread` or a session asked for several threads.
    pub fn uses_threads(&self) -> bool {
        self.internals.uses_threads.load(Relaxed)
    }

    /// Whether Open MPI is taking itself apart, and so allows no more MPI calls.
    pub fn is_finalizing(&self) -> bool {
        // `MPI_Finalized` knows nothing of sessions.
        match self.internals.sessions {
            Some(sessions) => sessions.load(Relaxed) == 0,
            None => self.has_finalized(),
        }
    }

    /// A program that uses only MPI's sessions has no `MPI_COMM_WORLD`.
    pub fn has_world(&self) -> bool {
        let mut initialized = 0;
        // SAFETY: it may be called at any time.
        unsafe { (self.calls.initialized)(&mut initialized) };
        initialized != 0 && !self.has_finalized()
    }

    fn has_finalized(&self) -> bool {
        let mut finalized = 0;
        // SAFETY: it may be called at any time.
        unsafe { (self.calls.finalized)(&mut finalized) };
        finalized != 0
    }
}

/// Windows, groups and requests.
impl Library {
    /// Where a window keeps its osc module, if [`window_group`](Self::window_group) is right.
    pub fn module_offset(&self) -> usize {
        self.internals.module_offset
    }

    /// What is in the place of a window's group, if its layout is the one that we expect.
    ///
    /// # Safety
    /// `win` must be a window.
    pub unsafe fn window_group(&self, win: Win) -> Group {
        // SAFETY: the offset is aligned and inside the object, whatever its layout.
        unsafe {
            win.0.byte_add(self.module_offset() - abi::GROUP_BEFORE_MODULE).cast::<Group>().read()
        }
    }

    /// Has `subscriber` decide the value of `key`, now and in each `MPI_Win_set_info`. If the
    /// application gave no value, it is offered an empty one.
    ///
    /// # Safety
    /// `win` must be a window that is being made, and `hints` what Open MPI passed with it.
    pub unsafe fn subscribe(
        &self,
        win: Win,
        hints: abi::Hints,
        key: &CStr,
        subscriber: InfoSubscriber,
    ) {
        const LONGEST_KEY_ON_4_1: usize = 26;
        if self.series > Series::V4_1 || key.count_bytes() <= LONGEST_KEY_ON_4_1 {
            // SAFETY: the caller's promise; Open MPI copies both strings.
            unsafe {
                // 4.1 reports the default that it is given here, and not the subscriber's answer to it.
                let default = subscriber(win, key.as_ptr(), c"".as_ptr());
                let default =
                    if default.is_null() { c"" } else { CStr::from_ptr(default) }.to_owned();
                (self.internals.functions.subscribe)(
                    win,
                    key.as_ptr(),
                    default.as_ptr(),
                    subscriber,
                )
            };
            return;
        }
        // 4.1 would cut such a key short, in place. It reports the user's own value back unasked.
        type Get = unsafe extern "C" fn(abi::Hints, Text, c_int, *mut u8, *mut c_int) -> c_int;
        let (mut value, mut found) = ([0u8; 64], 0);
        // SAFETY: that is 4.1's declaration, and it writes at most one byte more than it is told.
        unsafe {
            if let Some(get) = self.function::<Get>("opal_info_get").filter(|_| !hints.is_null()) {
                get(hints, key.as_ptr(), value.len() as c_int - 1, value.as_mut_ptr(), &mut found);
            }
            if found != 0 {
                subscriber(win, key.as_ptr(), value.as_ptr().cast());
            }
        }
    }

    /// Keeps a group, and so its address, from being reused until `MPI_Group_free`. False if it cannot.
    ///
    /// # Safety
    /// `group` must be a group that is not predefined.
    pub unsafe fn retain_group(&self, group: Group) -> bool {
        if self.internals.has_plain_objects {
            // SAFETY: a group starts with an object, and this is its layout.
            unsafe { &*group.0.cast::<Object>() }.references.fetch_add(1, Relaxed);
        }
        self.internals.has_plain_objects
    }

    /// The request that is always complete, which an operation on `MPI_PROC_NULL` gets too.
    pub fn finished_request(&self) -> Request {
        self.internals.finished_request
    }
}

/// MCA parameters and performance variables.
impl Library {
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
                Box::into_raw(Box::new(default.as_ptr())),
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
                Box::into_raw(Box::new(ptr::null())),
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

fn text(ours: &str) -> CString {
    CString::new(ours).expect("our own names and texts have no NUL")
}
