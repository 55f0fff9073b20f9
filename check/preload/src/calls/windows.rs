//! The calls on windows, before they reach the layer, and those for their memory.
//!
//! A library that checks arguments itself would end the job before the layer saw them.

use std::ffi::c_int;

use rsrdma_abi::{Aint, Group, SUCCESS, Win};

use super::{
    Call, collectives, exports,
    requests::{self, Request},
};
use crate::{
    communicators,
    context::Context,
    frees, layer,
    mpi::{library, pmpi},
    rank,
};

/// Makes the call, unless that ends the job, and reports its error if nobody else has.
fn run(call: &Call, fault: Option<String>) -> c_int {
    if let Some(fault) = fault {
        layer::note_error(None, &fault);
    }
    let code = call.run();
    if code != SUCCESS {
        let (mut text, mut len, mut class) = ([0_u8; 1024], 0 as c_int, 0 as c_int);
        // SAFETY: no library's texts are longer.
        unsafe {
            pmpi!(Error_class(code, &raw mut class));
            pmpi!(Error_string(class, text.as_mut_ptr(), &raw mut len));
        }
        if layer::is_programs_fault(class) {
            layer::note_error(None, &String::from_utf8_lossy(&text[..len as usize]));
        }
    }
    code
}

unsafe fn construct(call: &mut Call) -> c_int {
    let is_created = matches!(call.name, "MPI_Win_create" | "MPI_Win_create_c");
    let (size, comm) =
        (usize::from(is_created), call.len - 2 - usize::from(call.name.contains("allocate")));
    let (len, unit) = (call.arguments[size] as Aint, call.count(size + 1));
    let fault = match () {
        () if call.name.ends_with("dynamic") => None,
        () if len < 0 => Some(format!("the size {len} is negative")),
        () if unit < 1 => Some(format!("the displacement unit {unit} is not positive")),
        () if is_created => {
            layer::fault_of_memory(call.thread, call.arguments[0], len as usize, true)
                .map(|fault| format!("the window's memory {fault}"))
        }
        () => None,
    };
    fault.inspect(|fault| layer::note_error(None, fault));
    // SAFETY: see the module.
    unsafe { communicators::find(call.comm(comm)) }.map(|comm| collectives::meet(call, &comm));
    run(call, None)
}

fn is_null(call: &Call, win: usize) -> Option<String> {
    let win = Win(library().abi.handle(call.arguments[win]));
    (win == library().handles.win_null || win == Win::UNSET)
        .then(|| "the window is MPI_WIN_NULL".into())
}

unsafe fn fault_of_rank(call: &Call, rank: c_int, win: usize) -> Option<String> {
    let (library, mut group, mut size) = (library(), Group::UNSET, 0);
    // SAFETY: see the module.
    unsafe {
        pmpi!(Win_get_group(call.arguments[win], &raw mut group));
        (library.calls.group_size)(group, &mut size);
        (library.calls.group_free)(&mut group);
    }
    (rank != library.abi.constants.proc_null && !(0..size).contains(&rank))
        .then(|| format!("the window has no rank {rank}"))
}

unsafe fn operate(call: &mut Call) -> c_int {
    let has_request = call.name.starts_with("MPI_R");
    let win = call.len - 1 - usize::from(has_request);
    let (rank, counts): (_, &[_]) = match call.name.trim_end_matches("_c") {
        "MPI_Fetch_and_op" => (3, &[]),
        "MPI_Compare_and_swap" => (4, &[]),
        "MPI_Get_accumulate" | "MPI_Rget_accumulate" => (6, &[4, 8]),
        _ => (3, &[1, 5]),
    };
    let negative = counts.iter().map(|&index| call.count(index)).find(|&count| count < 0);
    let fault =
        is_null(call, win).or(negative.map(|count| format!("the count {count} is negative")));
    // SAFETY: see the module.
    let fault = fault.or_else(|| unsafe { fault_of_rank(call, call.int(rank), win) });
    let code = run(call, fault);
    Context::update(|context| context.is_idle = true);
    if let Some((target, number)) =
        Context::get().operation.filter(|_| has_request && code == SUCCESS)
    {
        // SAFETY: see the module.
        unsafe { requests::add(call, Request::Operation(target, number), false) };
    }
    code
}

/// The window is the last argument, and in these three calls the assertions precede it.
unsafe fn synchronise(call: &mut Call) -> c_int {
    if matches!(call.name, "MPI_Win_fence" | "MPI_Win_post" | "MPI_Win_start") {
        Context::update(|context| context.modes = call.int(call.len - 2));
    }
    run(call, is_null(call, call.len - 1))
}

unsafe fn pass(call: &mut Call) -> c_int {
    run(call, None)
}

unsafe fn allocate(call: &mut Call) -> c_int {
    frees::start_watching();
    call.run_and(|call| {
        // SAFETY: see the module.
        let start = unsafe { call.pointer::<usize>(2).read() };
        rank::with(|rank| rank.note_block(start, call.arguments[0]));
    })
}

/// Memory that must not be freed stays, so that the program can run on.
unsafe fn free(call: &mut Call) -> c_int {
    let start = call.arguments[0];
    if start == 0 || frees::allows(call.name, start, true).is_some() { call.run() } else { SUCCESS }
}

exports! {
    construct => 3: Win_create_dynamic,
        6: Win_create Win_create_c Win_allocate Win_allocate_c Win_allocate_shared Win_allocate_shared_c;
    operate => 7: Fetch_and_op Compare_and_swap, 8: Put Put_c Get Get_c, 9: Rput Rput_c Rget Rget_c Accumulate Accumulate_c,
        10: Raccumulate Raccumulate_c, 12: Get_accumulate Get_accumulate_c, 13: Rget_accumulate Rget_accumulate_c;
    synchronise => 1: Win_complete Win_wait Win_unlock_all Win_flush_all Win_flush_local_all Win_sync,
        2: Win_fence Win_unlock Win_lock_all Win_flush Win_flush_local, 3: Win_post Win_start, 4: Win_lock;
    pass => 1: Win_free, 2: Win_test Win_detach, 3: Win_attach;
    allocate => 3: Alloc_mem;
    free => 1: Free_mem;
}
