//! What the component finds on one host.

use std::{
    error::Error,
    ffi::{CStr, CString, c_char, c_void},
    mem::transmute,
    os::unix::ffi::OsStringExt,
};

use mpi_sys::MPI_Win;
use rsrdma::{Rank, component};
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
pub struct Host {
    pub name: String,
    pub ranks: Vec<Rank>,
    #[serde(flatten)]
    pub findings: Findings,
    pub bad_settings: Vec<String>,
}

#[derive(PartialEq, Deserialize, Serialize)]
pub struct Findings {
    pub mpi: Library,
    pub libfabric: Option<Library>,
    pub providers: Vec<String>,
    pub refused_providers: Vec<String>,
    pub btls: Vec<String>,
    pub cma: bool,
    pub vectors: String,
    pub gpus: Vec<String>,
    /// The parameter that chooses how kernels reach their peers.
    pub gpu_backend: String,
    /// What to change where something is missing.
    pub advice: Vec<String>,
}

#[derive(PartialEq, Deserialize, Serialize)]
pub struct Library {
    pub version: String,
    pub file: String,
}

/// A line of the table from which the engine chooses how to reach a peer.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Rule {
    pub operations: String,
    pub sizes: String,
    pub protocol: String,
}

type Survey = extern "C" fn() -> *const c_char;
type Question = unsafe extern "C" fn(MPI_Win, Rank) -> *const c_char;

/// The component, loaded from the file that Open MPI will load too.
pub struct Component {
    survey: Survey,
    path: Question,
    protocols: Question,
}

impl Component {
    /// Fails if the component cannot work with this process's Open MPI.
    pub fn load() -> Result<Self, Box<dyn Error>> {
        let file = CString::new(
            component::unpack()?.join(component::OSC_FILE).into_os_string().into_vec(),
        )?;
        // SAFETY: the file is the component that this command carries, which declares the functions so.
        let component = unsafe {
            let library = found(libc::dlopen(file.as_ptr(), libc::RTLD_NOW))?;
            let function = |name: &CStr| found(libc::dlsym(library, name.as_ptr()));
            Self {
                survey: transmute::<*mut c_void, Survey>(function(c"rsrdma_survey")?),
                path: transmute::<*mut c_void, Question>(function(c"rsrdma_win_path")?),
                protocols: transmute::<*mut c_void, Question>(function(c"rsrdma_win_protocols")?),
            }
        };
        component.facts().one("unsupported").map_or(Ok(component), |why| Err(why.into()))
    }

    /// The name of the path to `target`, and its table. There is neither if another component serves the window.
    ///
    /// # Safety
    /// The window must be live.
    pub unsafe fn route(&self, window: MPI_Win, target: Rank) -> (Option<String>, Vec<Rule>) {
        // SAFETY: each answer is null or a string that is never freed.
        let ask = |question: Question| unsafe {
            let answer = question(window, target);
            (!answer.is_null()).then(|| CStr::from_ptr(answer).to_string_lossy().into_owned())
        };
        let rule = |line: &str| {
            let mut cells = line.split('\t').map(String::from);
            Some(Rule { operations: cells.next()?, sizes: cells.next()?, protocol: cells.next()? })
        };
        (ask(self.path), ask(self.protocols).unwrap_or_default().lines().filter_map(rule).collect())
    }

    fn facts(&self) -> Facts {
        // SAFETY: the function returns a string that is never freed.
        Facts(unsafe { CStr::from_ptr((self.survey)()) }.to_string_lossy().into_owned())
    }

    /// MPI must be running, so that the component has its settings.
    pub fn survey(&self, name: String, ranks: Vec<Rank>) -> Host {
        let facts = self.facts();
        let library = |key: &str| {
            Some(Library { version: facts.one(key)?, file: facts.one(&format!("{key}_file"))? })
        };
        let findings = Findings {
            mpi: library("mpi").expect("Open MPI has registered the component"),
            libfabric: library("libfabric"),
            providers: facts.all("provider"),
            refused_providers: facts.all("refused"),
            btls: facts.all("btl"),
            cma: facts.one("no_cma").is_none(),
            vectors: facts.one("vectors").unwrap_or_default(),
            gpus: facts.all("gpu"),
            gpu_backend: facts.one("gpu_backend").unwrap_or_default(),
            advice: facts.advice(),
        };
        Host { name, ranks, findings, bad_settings: facts.all("bad_setting") }
    }
}

/// Checks what `dlopen` or `dlsym` has just returned.
fn found(address: *mut c_void) -> Result<*mut c_void, String> {
    if !address.is_null() {
        return Ok(address);
    }
    // SAFETY: the failed call has left its message.
    let why = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
    Err(format!("cannot load the component: {why}"))
}

/// Lines of a key, a tab and a value.
struct Facts(String);

impl Facts {
    fn all(&self, key: &str) -> Vec<String> {
        self.0
            .lines()
            .filter_map(|line| line.strip_prefix(key)?.strip_prefix('\t'))
            .map(Into::into)
            .collect()
    }

    fn one(&self, key: &str) -> Option<String> {
        self.all(key).pop()
    }

    fn advice(&self) -> Vec<String> {
        let fabric = match self.one("no_libfabric") {
            Some(why) => Some(format!(
                "Windows cannot span hosts: {why}. Install libfabric 1.17 or later (libfabric1 on \
                 Debian), or add its folder to LD_LIBRARY_PATH."
            )),
            None => self.one("provider").is_none().then(|| {
                "Windows cannot span hosts: no libfabric provider will do. Check FI_PROVIDER and the \
                 parameters osc_rsrdma_ofi_provider_include, _provider_exclude and _interface."
                    .into()
            }),
        };
        let cma = self.one("no_cma").map(|why| {
            format!(
                "Large transfers to malloc memory on this host are copied twice: {why}. Take window \
                 memory from MPI_Alloc_mem, or allow cross-memory attach (in a container, with \
                 --cap-add SYS_PTRACE)."
            )
        });
        let gpu = self
            .one("no_gpu")
            .map(|why| format!("There is a CUDA driver, but no GPU can be used: {why}."));
        fabric.into_iter().chain(cma).chain(gpu).collect()
    }
}
