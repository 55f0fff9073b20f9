//! The loaded objects that stacks have passed through, and whose each one is.

use std::{
    ffi::OsStr,
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::{PoisonError, RwLock},
};

use rsrdma_abi::{is_part_of_mpi, loader};

use crate::{Binary, python::Interpreter};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Owner {
    /// MPI with its Fortran bindings, or rsrdma.
    Mpi,
    /// What brings calls from Python: mpi4py, `ctypes` or `cffi`.
    Binding,
    /// The program may have Python linked in, so this may be the user's too.
    Interpreter,
    User,
}

pub(crate) struct Object {
    pub binary: Binary,
    /// What loading has added to the addresses in its file.
    pub bias: usize,
    pub owner: Owner,
    code: Range<usize>,
}

/// They are never forgotten, so a site can be named after its library has been closed.
static OBJECTS: RwLock<Vec<&'static Object>> = RwLock::new(Vec::new());

/// The object that has the code at `address`.
pub(crate) fn at(address: usize) -> Option<&'static Object> {
    let find = |objects: &[&'static Object]| {
        objects.iter().find(|object| object.code.contains(&address)).copied()
    };
    if let Some(known) = find(&OBJECTS.read().unwrap_or_else(PoisonError::into_inner)) {
        return Some(known);
    }
    // A thread that has the loader's lock may want ours, so ours is not held meanwhile.
    let new = look_up(address)?;
    let mut objects = OBJECTS.write().unwrap_or_else(PoisonError::into_inner);
    if find(&objects).is_none() {
        objects.push(Box::leak(Box::new(new)));
    }
    find(&objects)
}

fn look_up(address: usize) -> Option<Object> {
    let (code, bias, name) = loader::find_map(|object| {
        Some((object.segment_at(address)?, object.bias(), object.path().to_owned()))
    })?;
    let is_program = name.is_empty();
    let path = if is_program { c"/proc/self/exe" } else { &name };
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    let is_ours = code.contains(&(look_up as *const ()).addr());
    let owner = if Interpreter::is_within(&code) {
        Owner::Interpreter
    } else if is_program {
        Owner::User
    } else if is_ours {
        Owner::Mpi
    } else {
        owner_of_library(&path)
    };
    Some(Object { binary: Binary::at(&path), bias, owner, code })
}

fn owner_of_library(path: &Path) -> Owner {
    let name = path.file_name().unwrap_or_default().as_bytes();
    let starts_with = |starts: &[&str]| starts.iter().any(|it| name.starts_with(it.as_bytes()));
    if is_part_of_mpi(path) || starts_with(&["librsrdma."]) {
        Owner::Mpi
    } else if path.parent().is_some_and(|folder| folder.ends_with("mpi4py"))
        || starts_with(&["libffi.", "libffi-", "_ctypes.", "_cffi_backend."])
    {
        Owner::Binding
    } else {
        Owner::User
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_are_told_apart_by_their_paths() {
        for (path, owner) in [
            ("/usr/lib/libmpi_usempif08.so.40", Owner::Mpi),
            ("/usr/lib/libmpichfort.so.12", Owner::Mpi),
            ("/tmp/rsrdma/librsrdma.so", Owner::Mpi),
            ("/env/site-packages/mpi4py/MPI.openmpi.cpython-311.so", Owner::Binding),
            ("/home/me/mpi4py/demo/libsolver.so", Owner::User),
            ("/usr/lib/libpetsc.so", Owner::User),
        ] {
            assert_eq!(owner_of_library(Path::new(path)), owner, "{path}");
        }
    }
}
