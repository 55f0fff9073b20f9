//! What the engine's layer shows of windows: their making and their end, their memory, and errors.

mod bytes;
mod operations;
mod synchronisation;

use std::{ffi::c_int, fmt::Display, mem::MaybeUninit, sync::Once};

use osc_rdma::{IndexedCall, Synchronisation, memory::Span};
use rsrdma_abi::loader;
use rsrdma_check_layer::{Body, Checker, Exported, NewWindow, Operation, WindowId};

use crate::{
    boundary,
    cell::{Cell, Purpose},
    communicators,
    context::Context,
    ending, entry, frames, frees, mpi, pages,
    peers::{self, cells},
    rank::{self, Part, Region, Window},
    say, sites,
    thread::Thread,
};

struct Layer;

#[unsafe(no_mangle)]
static RSRDMA_CHECKER: Exported = &Layer;

/// Whether an error class is not that of a failure of the system.
pub fn is_programs_fault(class: c_int) -> bool {
    let mpi = &mpi::library().abi.constants;
    ![
        mpi.err_other,
        mpi.err_intern,
        mpi.err_no_mem,
        mpi.err_rma_shared,
        mpi.err_unsupported_operation,
    ]
    .contains(&class)
}

/// Reports an erroneous call, at once, since its error may end the job. A call has one error at most.
pub fn note_error(call: Option<&str>, cause: &dyn Display) {
    let context = Context::get();
    if context.has_error || !rank::is_active() {
        return;
    }
    Context::update(|context| context.has_error = context.name.is_some());
    // Only `rsrdma.h` has functions that get here without a context, and it has few.
    let name = context.name.unwrap_or_else(|| sites::keep_name(call.unwrap_or("a call")));
    misuse(name, cause.to_string(), None);
    ending::save();
}

fn misuse(call: &'static str, cause: String, window: Option<WindowId>) {
    let site = sites::of_call(call).site;
    rank::with(|rank| rank.misuse(cause, site, window));
    peers::announce();
}

fn is_mapped(address: usize) -> bool {
    // SAFETY: it only asks, and has room for the answer on one page.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::syscall(
            libc::SYS_mincore,
            address - address % page,
            1_usize,
            MaybeUninit::<u8>::uninit().as_mut_ptr(),
        ) == 0
    }
}

/// Whether the processor may read an address, as it may not a GPU's.
fn is_on_host(address: usize) -> bool {
    let mut byte = 0_u8;
    let (to, from) = ([(&raw mut byte).expose_provenance(), 1], [address, 1]);
    // SAFETY: the kernel checks the address, and writes one byte.
    let read = || unsafe {
        libc::process_vm_readv(libc::getpid(), to.as_ptr().cast(), 1, from.as_ptr().cast(), 1, 0)
    };
    pages::is_watched(address) || read() == 1
}

/// What is wrong with these bytes as memory of the program's. Only a `thorough` look takes system calls.
pub fn fault_of_memory(
    thread: &Thread,
    start: usize,
    len: usize,
    is_thorough: bool,
) -> Option<&'static str> {
    let last = start.saturating_add(len.checked_sub(1)?);
    match () {
        () if start == 0 => Some("is NULL"),
        () if rank::with(|rank| rank.is_freed(start))? => Some("has been freed"),
        () if !is_thorough => None,
        () if !is_mapped(start) || !is_mapped(last) => {
            Some("is not all mapped: it was never allocated, or has been freed")
        }
        // What start-up leaves on the stack points there.
        () if loader::file_at(start)
            .is_some_and(|file| frames::is_named(file.as_bytes(), &["ld-"])) =>
        {
            Some("is the dynamic loader's, so its pointer was never set")
        }
        () => {
            thread.stack().contains(&start).then(|| frames::fault_of_variable(start..last + 1))?
        }
    }
}

/// Runs `checked` as the program's call of this name, or else only makes the call.
fn enter(name: &'static str, body: Body<'_>, checked: impl FnOnce(&'static Thread, Body<'_>)) {
    if !rank::is_active() {
        body();
        return;
    }
    entry::inside(|thread| match Context::get().name {
        Some(_) => checked(thread, body),
        None => Context::within(name, || checked(thread, body)),
    });
}

fn addresses(memory: Span) -> std::ops::Range<u64> {
    let start = memory.start().addr() as u64;
    start..start + memory.len() as u64
}

fn admit(new: NewWindow<'_>) -> Option<WindowId> {
    // SAFETY: the engine has just used the communicator.
    let comm = unsafe { communicators::find(new.comm) }?;
    let (id, site) = (comm.next_window(), sites::of_call(new.constructor).site);
    let (memory, is_shared) = (new.window.memory(), new.constructor.ends_with("shared"));
    let own = [addresses(memory).start, new.unit as u64];
    let (mut all, library) = (vec![own; comm.members.len()], mpi::library());
    let (byte, len) = (library.handles.byte, size_of_val(&own) as i32);
    // SAFETY: there is room for each member's two words.
    unsafe {
        (library.calls.allgather)(
            own.as_ptr().cast(),
            len,
            byte,
            all.as_mut_ptr().cast(),
            len,
            byte,
            new.comm,
        )
    };
    let is_dynamic = new.constructor.ends_with("dynamic");
    let part = |(&rank, [base, unit]): (&u32, [u64; 2])| Part {
        rank,
        unit,
        base: if is_dynamic { 0 } else { base },
    };
    let parts: Vec<_> = comm.members.iter().zip(all).map(part).collect();
    let view = |(rank, &part)| Some((new.window.shared_query(Some(rank)).ok()?.0, part));
    let views: Vec<_> = match is_shared {
        true => parts.iter().enumerate().filter_map(view).collect(),
        false => vec![(memory, parts[comm.own])],
    };
    frees::start_watching();
    rank::with(|rank| {
        let (is_allocated, is_on_device) =
            (new.constructor.contains("allocate"), new.window.has_device_memory());
        rank.add_window(id, Window::new(site, parts, comm.own, is_shared));
        for (view, Part { rank: owner, base, .. }) in views {
            rank.add_region(Region {
                window: id,
                addresses: addresses(view),
                owner: (owner, base),
                is_allocated,
                is_on_device,
            });
        }
        id
    })
}

impl Checker for Layer {
    fn admit(&self, window: NewWindow<'_>) -> Option<WindowId> {
        static WARNED: Once = Once::new();
        if !rank::has_started() {
            WARNED.call_once(|| {
                say("rsrdma: check: windows are checked only after MPI_Init, so this one is not\n")
            });
        }
        rank::is_active().then(|| entry::inside(|_| admit(window)))?
    }

    fn issue(&self, window: WindowId, operation: Operation<'_>, body: Body<'_>) {
        enter(operation.name, body, |thread, body| {
            operations::issue(thread, window, operation, body)
        });
    }

    fn issue_rows(
        &self,
        window: WindowId,
        name: &'static str,
        rows: (IndexedCall<'_>, &[u64]),
        body: Body<'_>,
    ) {
        enter(name, body, |thread, body| operations::issue_rows(thread, window, name, rows, body));
    }

    fn synchronise(&self, window: WindowId, call: Synchronisation<'_>, body: Body<'_>) {
        let name = synchronisation::name(call);
        enter(name, body, |thread, body| synchronisation::synchronise(thread, window, call, body));
    }

    fn attach(&self, window: WindowId, memory: Span, body: Body<'_>) {
        enter("MPI_Win_attach", body, |thread, body| {
            let start = memory.start().addr();
            fault_of_memory(thread, start, memory.len(), true)
                .inspect(|fault| note_error(None, &format!("the memory {fault}")));
            if body() {
                let is_on_device = !memory.is_empty() && !is_on_host(start);
                rank::with(|rank| {
                    let (addresses, owner) = (addresses(memory), (rank.own, start as u64));
                    rank.add_region(Region {
                        window,
                        addresses,
                        owner,
                        is_allocated: false,
                        is_on_device,
                    });
                });
            }
        });
    }

    fn detach(&self, window: WindowId, start: usize, body: Body<'_>) {
        enter("MPI_Win_detach", body, |_, body| {
            body().then(|| rank::with(|rank| rank.remove_region(window, start)));
        });
    }

    fn other(&self, window: WindowId, name: &'static str, body: &mut dyn FnMut()) {
        let mut body = || {
            body();
            true
        };
        enter(name, &mut body, |thread, body| {
            body();
            let own = rank::with(|rank| {
                match name {
                    _ if name.ends_with("on_stream") => {
                        rank.note_gap("operations of GPU streams and kernels")
                    }
                    "RSRDMA_Win_notify_threshold" => rank.note_polling(window),
                    _ => {}
                }
                rank.own
            });
            if matches!(
                name,
                "RSRDMA_Notify_read" | "RSRDMA_Notify_wait" | "RSRDMA_Win_reset_notify_value"
            ) {
                cells::acquire(
                    thread,
                    own.map(|own| Cell::new(own, window, Purpose::Notifications)).as_slice(),
                );
            }
        });
    }

    fn close(&self, window: WindowId, body: Body<'_>) {
        enter("MPI_Win_free", body, |thread, body| synchronisation::close(thread, window, body));
    }

    fn note_error(&self, call: Option<&str>, class: Option<c_int>, cause: &dyn Display) {
        if class.is_none_or(is_programs_fault) {
            boundary::unobserved(|| note_error(call, cause));
        }
    }
}
