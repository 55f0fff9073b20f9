//! The two ways in which the engine gets into a process.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rsrdma_abi::{Library, Series};

use crate::{
    cache::unpack,
    carried::{CHECKER, COMPONENT, Carried, PRELOADED, SHARE_HEAP},
    component,
    environment::{Variables, setting},
    error::Error,
};

const PRELOAD: &str = "LD_PRELOAD";

/// Over TCP, libfabric's `ofi_rxm` would fill 64 MiB with receive buffers. Over verbs, 128 is its default.
const RXM_RECEIVES: &str = "FI_OFI_RXM_MSG_RX_SIZE";

/// A way into a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Open MPI loads the component.
    Component,
    /// The dynamic loader puts our library before the MPI's.
    Preload,
}

impl Route {
    /// The component if this library can load it. A process never gets both, so an earlier preload decides too.
    pub fn of(library: &Library) -> Self {
        let loaders = ["mca_dl_dlopen_component", "mca_dl_libltdl_component"];
        let can_load = loaders.iter().any(|loader| library.symbols.address(loader).is_some());
        let is_preloaded = preloads().iter().any(|file| file.ends_with(PRELOADED.name));
        match can_load && Series::of(&library.version).is_some() && !is_preloaded {
            true => Self::Component,
            false => Self::Preload,
        }
    }

    /// The library that holds the engine on this route.
    pub fn library(self) -> &'static Carried {
        match self {
            Self::Component => &COMPONENT,
            Self::Preload => &PRELOADED,
        }
    }

    /// Unpacks that library, and returns the variables that a new process needs. Once they are set, it returns no others.
    pub fn environment(self) -> Result<Variables, Error> {
        let mut variables = match self {
            Self::Component => component::environment()?,
            Self::Preload => vec![(PRELOAD, preload(&[], &[&PRELOADED])?)],
        };
        variables.extend(Self::fabric_defaults());
        Ok(variables)
    }

    /// The same for a process whose large allocations the engine serves too.
    pub fn environment_sharing_heap(self) -> Result<Variables, Error> {
        let libraries = match self {
            Self::Component => preload(&[&COMPONENT, &SHARE_HEAP], &[]),
            Self::Preload => preload(&[&SHARE_HEAP], &[&PRELOADED]),
        };
        Ok([self.environment()?, vec![(PRELOAD, libraries?)]].concat())
    }

    /// The same for a process that is checked, and whose heap is shared or not. The checker must see each call first.
    pub fn environment_checking(self, shares_heap: bool) -> Result<Variables, Error> {
        let mut variables =
            if shares_heap { self.environment_sharing_heap() } else { self.environment() }?;
        let others =
            variables.iter().rfind(|(name, _)| *name == PRELOAD).map(|(_, list)| list.clone());
        let mut list = unpacked(&CHECKER)?.into_os_string();
        if let Some(others) = others.or_else(|| setting(PRELOAD)) {
            list.extend([OsStr::new(":"), &others]);
        }
        variables.push((PRELOAD, list));
        Ok(variables)
    }

    /// What the engine wants of libfabric on either route, where the user has not chosen.
    pub fn fabric_defaults() -> Variables {
        Vec::from_iter(setting(RXM_RECEIVES).is_none().then(|| (RXM_RECEIVES, "128".into())))
    }
}

/// What is preloaded already. The dynamic loader takes colons and blanks for separators.
fn preloads() -> Vec<PathBuf> {
    let list = setting(PRELOAD).unwrap_or_default();
    let files = list.as_bytes().split(|byte| b": ".contains(byte)).filter(|file| !file.is_empty());
    files.map(|file| OsStr::from_bytes(file).into()).collect()
}

fn unpacked(library: &Carried) -> Result<PathBuf, Error> {
    match unpack(library)? {
        file if file.as_os_str().as_bytes().contains(&b' ') => Err(Error::Blank(file)),
        file => Ok(file),
    }
}

/// The user's preloads between ours. A profiling tool must come before the calls that it is to see.
fn preload(before: &[&Carried], after: &[&Carried]) -> Result<OsString, Error> {
    let unpacked = |library: &&Carried| unpacked(library);
    let is_ours =
        |file: &Path| before.iter().chain(after).any(|library| file.ends_with(library.name));
    let users = preloads().into_iter().filter(|file| !is_ours(file)).map(Ok);
    let files = before.iter().map(unpacked).chain(users).chain(after.iter().map(unpacked));
    let files: Vec<_> =
        files.map(|file| file.map(PathBuf::into_os_string)).collect::<Result<_, _>>()?;
    Ok(files.join(OsStr::new(":")))
}
