//! Where in the user's code this thread is.

use std::{
    cell::RefCell,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{
    Location, Name, Namer, PythonLine,
    objects::{self, Owner},
    python::Interpreter,
    unwind,
};

/// One place in the user's code. It means something only in this process: send its [`Location`] to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site(Place);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Place {
    #[default]
    Unknown,
    /// The call that returns to this address.
    Call(usize),
    Instruction(usize),
    Python(&'static PythonLine),
}

impl Site {
    /// What [`capture`](Self::capture) gives on a thread that is in none of the user's code.
    pub const UNKNOWN: Self = Self(Place::Unknown);

    /// The user's innermost frame, which may be one of Python. It skips rsrdma, MPI with its bindings, and mpi4py.
    ///
    /// It takes locks and may allocate, so it is not for a signal handler. When it first meets an address, it reads
    /// that binary's symbols, since `rsrdma.h` and tools have wrappers within the user's own binary.
    pub fn capture() -> Self {
        let mut found = Self::UNKNOWN;
        walk(|site| {
            let is_wrapper = site.is_wrapper();
            if !is_wrapper {
                found = site;
            }
            is_wrapper
        });
        found
    }

    /// The instruction at this address, such as a load that has faulted. A signal handler may call this.
    pub const fn at(instruction_address: usize) -> Self {
        Self(Place::Instruction(instruction_address))
    }

    /// The same place, in a form for files and other ranks.
    pub fn locate(self) -> Location {
        let in_binary = |address: usize, location: fn(_, _) -> Location| {
            objects::at(address).map_or(Location::Unknown, |object| {
                location(object.binary.clone(), (address - object.bias) as u64)
            })
        };
        match self.0 {
            Place::Unknown => Location::Unknown,
            Place::Call(address) => in_binary(address, Location::Call),
            Place::Instruction(address) => in_binary(address, Location::Instruction),
            Place::Python(line) => Location::Python(line.clone()),
        }
    }

    /// Its function, file and line. The first name in each binary reads that file, which can take milliseconds.
    pub fn name(self) -> Name {
        let location = self.locate();
        namer().name(&location)
    }

    fn is_wrapper(self) -> bool {
        thread_local! {
            static KNOWN: RefCell<FxHashMap<usize, bool>> = RefCell::default();
        }
        let Place::Call(address) = self.0 else { return false };
        let ask = || self.name().is_wrapper;
        // Handlers of `atexit` run after the thread's own data has been dropped.
        KNOWN
            .try_with(|known| *known.borrow_mut().entry(address).or_insert_with(ask))
            .unwrap_or_else(|_| ask())
    }
}

/// A few sites, from the caller of MPI outwards.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stack(SmallVec<[Site; 2]>);

impl Stack {
    /// Up to `depth` frames. Unlike [`Site::capture`] it reads no file, so wrappers may be among them.
    pub fn capture(depth: usize) -> Self {
        let mut sites = SmallVec::new();
        walk(|site| {
            sites.push(site);
            sites.len() < depth
        });
        Self(sites)
    }

    /// From the innermost outwards.
    pub fn sites(&self) -> &[Site] {
        &self.0
    }

    /// The names of those that are not wrappers, up to the main program.
    pub fn names(&self) -> Vec<Name> {
        let locations: Vec<_> = self.0.iter().map(|site| site.locate()).collect();
        namer().name_stack(locations)
    }
}

impl FromIterator<Site> for Stack {
    fn from_iter<I: IntoIterator<Item = Site>>(sites: I) -> Self {
        Self(sites.into_iter().collect())
    }
}

/// Gives `visit` the frames that are not in the libraries of MPI or rsrdma, for as long as it returns true.
fn walk(mut visit: impl FnMut(Site) -> bool) {
    let mut has_tried_python = false;
    unwind::walk(|address| {
        let owner = objects::at(address).map(|object| object.owner);
        // Code that is in no file may be Numba's.
        if !matches!(owner, Some(Owner::Mpi | Owner::User))
            && !std::mem::replace(&mut has_tried_python, true)
        {
            let mut lines = Interpreter::get().into_iter().flat_map(Interpreter::lines).peekable();
            if lines.peek().is_some() {
                lines.all(|line| visit(Site(Place::Python(line))));
                return false;
            }
        }
        match owner {
            Some(Owner::Mpi | Owner::Binding) => true,
            Some(Owner::Interpreter | Owner::User) => visit(Site(Place::Call(address))),
            None => false,
        }
    });
}

fn namer() -> MutexGuard<'static, Namer> {
    static NAMER: LazyLock<Mutex<Namer>> = LazyLock::new(Mutex::default);
    NAMER.lock().unwrap_or_else(PoisonError::into_inner)
}
