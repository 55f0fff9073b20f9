//! What the program can ask of a window, and the window behind its handle would answer wrongly.

use std::{
    ffi::{CStr, CString, c_int, c_void},
    ptr,
    sync::{Arc, LazyLock, Mutex},
};

use rsrdma_abi::{Aint, Group, Info, SUCCESS, Win};
use rsrdma_shim::{
    calls::{answer_at, serve},
    fault::{Fault, check},
    library, lock,
    window::{self, Flavor},
};
use rustc_hash::FxHashMap;

use crate::{
    export::exports,
    windows::{self, Plain, Served},
};

/// The predefined attributes. They outlast their window, since its delete callbacks may ask for them.
pub struct Attributes {
    pub base: usize,
    pub size: Aint,
    pub unit: c_int,
    pub flavor: c_int,
    pub model: c_int,
}

pub static ATTRIBUTES: LazyLock<Mutex<FxHashMap<Win, Arc<Attributes>>>> =
    LazyLock::new(Mutex::default);

/// A predefined attribute of one of our windows: what C gets, which is mostly an address, and what Fortran gets.
pub fn predefined(win: Win, key: c_int) -> Option<(*const c_void, Aint)> {
    let (all, mpi) = (lock(&ATTRIBUTES), &library().abi.constants);
    let Attributes { base, size, unit, flavor, model } = &**all.get(&win)?;
    let int = |value: &c_int| (ptr::from_ref(value).cast(), *value as Aint);
    match key {
        _ if key == mpi.win_base => Some((ptr::with_exposed_provenance(*base), *base as Aint)),
        _ if key == mpi.win_size => Some((ptr::from_ref(size).cast(), *size)),
        _ if key == mpi.win_disp_unit => Some(int(unit)),
        _ if key == mpi.win_create_flavor => Some(int(flavor)),
        _ => (key == mpi.win_model).then(|| int(model)),
    }
}

/// The value that an info object has for a key.
///
/// # Safety
/// `info` must be an info object, or null.
pub unsafe fn value_in(info: Info, key: &CStr) -> Result<Option<String>, Fault> {
    // The least `MPI_MAX_INFO_VAL` of any ABI.
    let (mut value, mut found) = ([0_u8; 256], 0);
    if info != library().handles.info_null {
        let (get, room) = (library().calls.info_get, value.len() as c_int - 1);
        // SAFETY: the caller's promise. It writes at most one byte more than it is told.
        check("MPI_Info_get", unsafe {
            get(info, key.as_ptr(), room, value.as_mut_ptr().cast(), &mut found)
        })?;
    }
    let text = CStr::from_bytes_until_nul(&value).unwrap_or_default().to_string_lossy();
    Ok((found != 0).then(|| text.trim().into()))
}

/// Offers a window the values in an info object.
///
/// # Safety
/// As for [`value_in`].
pub unsafe fn offer(keys: &mut window::Info, flavor: Flavor, info: Info) -> Result<(), Fault> {
    for key in flavor.keys() {
        // SAFETY: the caller's promise.
        if let Some(value) = unsafe { value_in(info, key) }? {
            keys.offer(&key.to_string_lossy(), &value);
        }
    }
    Ok(())
}

/// Runs the body of a call on one of our windows.
unsafe fn with_served(
    win: Win,
    name: &str,
    body: impl FnOnce(&Served) -> Result<(), Fault>,
) -> c_int {
    let served = windows::find(Win(library().abi.handle(win.0)));
    // SAFETY: the program passes a window, which `serve` finds too.
    unsafe { serve::<Plain>(win, name, |_| served.map_or(Ok(()), |served| body(served.as_ref()))) }
}

exports! {
    Win_get_attr(win: Win, key: c_int, value: *mut *const c_void, found: *mut c_int) |original| {
        let code = original(win, key, value, found);
        if let Some((ours, _)) = predefined(Win(library().abi.handle(win.0)), key).filter(|_| code == SUCCESS) {
            value.write(ours);
            found.write(1);
        }
        code
    };

    Win_get_group(win: Win, group: *mut Group) |_| with_served(win, "MPI_Win_get_group", |served| {
        answer_at(group.cast::<u8>().as_mut())?;
        // No call takes a further reference to a group.
        check("MPI_Group_excl", (library().calls.group_excl)(served.window.group(), 0, &0, group))
    });

    Win_set_info(win: Win, info: Info) |_| with_served(win, "MPI_Win_set_info", |served| {
        let mut keys = lock(&served.info);
        offer(&mut keys, served.flavor, Info(library().abi.handle(info.0)))?;
        Ok(keys.update(&served.window)?)
    });

    Win_get_info(win: Win, place: *mut Info) |_| with_served(win, "MPI_Win_get_info", |served| {
        answer_at(place.cast::<u8>().as_mut())?;
        let (calls, mut info) = (&library().calls, Info::UNSET);
        check("MPI_Info_create", (calls.info_create)(&mut info))?;
        library().abi.write_handle(place, 0, info.0);
        served.flavor.keys().try_for_each(|key| {
            let value = lock(&served.info).offer(&key.to_string_lossy(), "").and_then(|value| CString::new(value).ok());
            value.map_or(Ok(()), |value| check("MPI_Info_set", (calls.info_set)(info, key.as_ptr(), value.as_ptr())))
        })
    });
}
