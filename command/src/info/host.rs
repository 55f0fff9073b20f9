//! What the engine finds on one host.

#![forbid(unsafe_code)]

use std::ffi::c_int;

use serde::{Deserialize, Serialize};

use crate::engine::Engine;

#[derive(Deserialize, Serialize)]
pub struct Host {
    pub name: String,
    pub ranks: Vec<c_int>,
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
    /// Whether each NIC reaches each GPU's memory, or why not.
    pub gpu_direct: Vec<String>,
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

impl Host {
    /// MPI must be running, so that the engine has its settings.
    pub fn survey(engine: Engine, name: String, ranks: Vec<c_int>) -> Self {
        let facts = Facts(engine.survey());
        let library = |key: &str| {
            Some(Library { version: facts.one(key)?, file: facts.one(&format!("{key}_file"))? })
        };
        let findings = Findings {
            mpi: library("mpi").expect("the engine has started"),
            libfabric: library("libfabric"),
            providers: facts.all("provider"),
            refused_providers: facts.all("refused"),
            btls: facts.all("btl"),
            cma: facts.one("no_cma").is_none(),
            vectors: facts.one("vectors").unwrap_or_default(),
            gpus: facts.all("gpu"),
            gpu_direct: facts.all("gpu_direct"),
            gpu_backend: facts.one("gpu_backend").unwrap_or_default(),
            advice: facts.advice(),
        };
        Self { name, ranks, findings, bad_settings: facts.all("bad_setting") }
    }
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
                 parameters ofi_provider_include, ofi_provider_exclude and ofi_interface."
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
        let gpu = self.one("no_gpu").map(|why| format!("No GPU can be used: {why}."));
        fabric.into_iter().chain(cma).chain(gpu).collect()
    }
}
