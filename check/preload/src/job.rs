//! The checker's settings, its start within `MPI_Init`, and its end within `MPI_Finalize`.

use std::{
    env,
    ffi::{c_int, c_void},
    fs, ptr,
    sync::OnceLock,
    time::{Duration, Instant},
};

use rsrdma_abi::{Comm, SUCCESS, do_not_copy, loader};
use rsrdma_check::{Summary, Suppressions};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    calls::{Call, exports},
    communicators,
    ending::{FAILURE, save, write_json},
    entry, frames,
    mpi::{self, pmpi},
    peers::{
        self, cells,
        exchange::{self, Channel, Note},
        mailbox,
    },
    rank, say, threads, watch,
};

/// How long rank 0 lets its neighbours finish, since a launcher kills them once it has failed.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

struct Job {
    /// A copy of `MPI_COMM_WORLD`.
    comm: Comm,
    own: usize,
    ranks: usize,
    /// The other ranks' processes on this host.
    neighbours: Vec<i32>,
}

static JOB: OnceLock<Job> = OnceLock::new();

fn suppressions() -> Result<Suppressions, String> {
    let Some(path) = env::var_os("RSRDMA_CHECK_SUPPRESSIONS") else {
        return Ok(Suppressions::default());
    };
    let file =
        fs::read(&path).map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
    Suppressions::parse(&file).map_err(|fault| format!("{}, {fault}", path.display()))
}

/// Every rank's value, at every rank or only at rank 0.
fn gather<T: Serialize + DeserializeOwned>(
    comm: Comm,
    ranks: usize,
    value: &T,
    is_for_all: bool,
) -> Vec<T> {
    let (own, byte) =
        (postcard::to_allocvec(value).expect("it is plain data"), mpi::library().handles.byte);
    let (len, mut lens) = (own.len() as c_int, vec![0 as c_int; ranks]);
    // SAFETY: each buffer has the length that its counts add up to.
    unsafe {
        match is_for_all {
            true => pmpi!(Allgather(&raw const len, 4, byte, lens.as_mut_ptr(), 4, byte, comm)),
            false => pmpi!(Gather(&raw const len, 4, byte, lens.as_mut_ptr(), 4, byte, 0, comm)),
        };
        let starts: Vec<_> =
            lens.iter().scan(0, |next, len| Some(std::mem::replace(next, *next + len))).collect();
        let mut all = vec![0_u8; lens.iter().sum::<c_int>() as usize + 1];
        let (from, to, counts) = (own.as_ptr(), all.as_mut_ptr(), lens.as_ptr());
        match is_for_all {
            true => pmpi!(Allgatherv(from, len, byte, to, counts, starts.as_ptr(), byte, comm)),
            false => pmpi!(Gatherv(from, len, byte, to, counts, starts.as_ptr(), byte, 0, comm)),
        };
        let part = |(&start, &len): (&c_int, &c_int)| {
            postcard::from_bytes(&all[start as usize..][..len as usize]).ok()
        };
        starts.iter().zip(&lens).filter_map(part).collect()
    }
}

unsafe fn init(call: &mut Call) -> c_int {
    if rank::has_started() {
        return call.run();
    }
    let suppressions = suppressions().unwrap_or_else(|fault| {
        say(format_args!("rsrdma: {fault}\n"));
        std::process::exit(2)
    });
    mpi::hide_what_is_missing();
    loader::drop_preloads(|file| frames::is_named(file, &["librsrdma.check."]));
    call.run_and(|call| {
        let (library, mut comm, mut own, mut ranks, mut key) =
            (mpi::library(), Comm::UNSET, 0, 0, 0);
        // SAFETY: MPI has just started. Attributes of `MPI_COMM_SELF` go in reverse order, so ours is the last.
        unsafe {
            pmpi!(Comm_dup(library.handles.comm_world, &raw mut comm));
            (library.calls.comm_rank)(comm, &mut own);
            (library.calls.comm_size)(comm, &mut ranks);
            (library.calls.comm_create_keyval)(do_not_copy, finalize, &mut key, ptr::null_mut());
            (library.calls.comm_set_attr)(library.handles.comm_self, key, ptr::null_mut());
            (library.calls.comm_free_keyval)(&mut key);
            libc::pthread_atfork(None, None, Some(rank::deactivate));
        }
        let (own, ranks) = (own as usize, ranks as usize);
        // Process ids mean the same only under one kernel, and in one namespace.
        let host = (
            fs::read("/proc/sys/kernel/random/boot_id").ok(),
            fs::read_link("/proc/self/ns/pid").ok(),
        );
        let process = std::process::id() as i32;
        let all = gather(comm, ranks, &(host.clone(), process), true).into_iter();
        let neighbours: Vec<_> = all
            .filter(|other| other.0 == host && other.1 != process)
            .map(|other| other.1)
            .collect();
        watch::set_neighbours(neighbours.clone());
        JOB.get_or_init(|| Job { comm, own, ranks, neighbours });
        rank::note_start();
        cells::open(comm, ranks);
        mailbox::open(comm, own, ranks);
        call.thread.set_slot(0);
        rank::start(own, ranks, suppressions);
        if let Some(why) = watch::obstacle() {
            rank::with(|rank| rank.note_gap(&format!("all loads and stores, since {why}")));
        }
    })
}

extern "C" fn finalize(_: usize, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    let Some(job) = JOB.get().filter(|_| rank::is_active()) else { return SUCCESS };
    entry::inside(|thread| {
        // SAFETY: the world lasts until these callbacks are over.
        if let Some(world) = unsafe { communicators::find(mpi::library().handles.comm_world) } {
            let (members, channel) = (
                (&world.members[..], world.own),
                Channel::Collective(world.id, world.next_collective()),
            );
            exchange::meet(thread, members, channel, "MPI_Finalize", Note::default(), |_, _| ());
        }
        rank::with(|rank| {
            rank.resample();
            rank.remove_windows();
            threads::gap().inspect(|gap| rank.note_gap(gap));
        });
        mailbox::close();
        peers::announce();
        let own = rank::finish();
        watch::stop();
        cells::close();
        let mut all = gather(job.comm, job.ranks, &own, false).into_iter();
        // SAFETY: the communicator is ours.
        unsafe { (mpi::library().calls.comm_free)(&mut { job.comm }) };
        if let Some(mut summary) = all.next().filter(|_| job.own == 0) {
            all.for_each(|other| summary.merge(other));
            conclude(&summary);
        }
    });
    SUCCESS
}

fn conclude(summary: &Summary) {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, usize), argument: usize) -> c_int;
    }
    say(summary);
    if !write_json(summary) || summary.has_errors() {
        // SAFETY: this library is never unloaded.
        unsafe { on_exit(fail, std::process::id() as usize) };
    }
}

extern "C" fn fail(status: c_int, process: usize) {
    if status != 0 || process != std::process::id() as usize {
        return;
    }
    let (began, neighbours) = (Instant::now(), JOB.get().map_or(&[][..], |job| &job.neighbours));
    // SAFETY: signal 0 only asks. glibc lets a handler call `exit`, which goes on with the other handlers.
    unsafe {
        while neighbours.iter().any(|&other| libc::kill(other, 0) == 0)
            && began.elapsed() < EXIT_PATIENCE
        {
            std::thread::sleep(Duration::from_millis(5));
        }
        libc::exit(FAILURE)
    }
}

unsafe fn give_up(call: &mut Call) -> c_int {
    JOB.get().inspect(|job| peers::abort::lead(job.ranks));
    save();
    call.run()
}

exports! {
    init => 2: Init, 4: Init_thread;
    give_up => 2: Abort;
}
