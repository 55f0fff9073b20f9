//! The calls that open and close epochs. Each tells its clock before the engine's call, and learns after it.

use std::ffi::c_int;

use osc_rdma::{LockKind, Synchronisation};
use rsrdma_check::Kind;
use rsrdma_check_layer::{Body, WindowId};

use super::misuse;
use crate::{
    cell::{Cell, Purpose},
    context::Context,
    frames,
    mpi::library,
    peers::{
        cells,
        exchange::{self, Channel, Note},
    },
    rank::{self, Level, Window},
    sites,
    thread::Thread,
};

pub fn name(call: Synchronisation<'_>) -> &'static str {
    use Synchronisation::*;
    match call {
        Fence { .. } => "MPI_Win_fence",
        Post { .. } => "MPI_Win_post",
        Start { .. } => "MPI_Win_start",
        Complete => "MPI_Win_complete",
        Wait => "MPI_Win_wait",
        Test => "MPI_Win_test",
        Lock { .. } => "MPI_Win_lock",
        LockAll { .. } => "MPI_Win_lock_all",
        Unlock(Some(_)) => "MPI_Win_unlock",
        Unlock(None) => "MPI_Win_unlock_all",
        Flush(_) | FlushLocal(_) => "MPI_Win_flush",
        Sync => "MPI_Win_sync",
    }
}

/// One such call.
#[derive(Clone, Copy)]
struct Epochs<'a> {
    thread: &'a Thread,
    id: WindowId,
    name: &'static str,
    modes: c_int,
}

pub fn synchronise(thread: &Thread, id: WindowId, call: Synchronisation<'_>, body: Body<'_>) {
    use Synchronisation::*;
    let epochs = Epochs { thread, id, name: name(call), modes: Context::get().modes };
    let last_store = rank::with(|rank| {
        rank.note_synchronisation(id, matches!(call, Fence { .. } | Complete | Wait | Test))
    })
    .flatten();
    if let Some(store) = last_store.filter(|_| epochs.asserts(library().abi.constants.mode_nostore))
    {
        let (cause, site) = (
            "MPI_MODE_NOSTORE is asserted after a store to the window",
            sites::of_call(epochs.name).site,
        );
        rank::with(|rank| rank.misuse_by(cause.into(), &[site, store], Some(id)));
    }
    match call {
        Fence { .. } => epochs.fence(body),
        Post { origins, .. } => _ = body().then(|| epochs.post(origins)),
        Start { targets, .. } => _ = body().then(|| epochs.start(targets)),
        Complete => {
            let targets = rank::with(|rank| rank.end_access(thread, id)).flatten();
            exchange::release(thread, &targets.unwrap_or_default(), Channel::Complete(id));
            body();
        }
        Wait | Test if body() => {
            let origins = rank::with(|rank| rank.end_exposure(thread, id)).flatten();
            exchange::acquire(
                thread,
                &origins.unwrap_or_default(),
                Channel::Complete(id),
                epochs.name,
            );
        }
        Wait | Test => Context::update(|context| context.is_idle = true),
        Lock { rank, kind, no_check } => {
            _ = body().then(|| epochs.lock(Some(rank), kind == LockKind::Exclusive, no_check))
        }
        LockAll { no_check } => _ = body().then(|| epochs.lock(None, false, no_check)),
        Unlock(target) => epochs.unlock(target, body),
        Flush(target) => epochs.flush(target, Level::Remote, body),
        FlushLocal(target) => epochs.flush(target, Level::Local, body),
        Sync => {
            rank::with(|rank| rank.note_polling(id));
            if let Some(Some(first)) =
                epochs.window(|window| window.is_shared.then(|| window.parts[0].rank))
            {
                let cell = [Cell::new(first, id, Purpose::Syncs)];
                epochs.release(&cell);
                cells::acquire(thread, &cell);
            }
            body();
        }
    }
}

pub fn close(thread: &Thread, id: WindowId, body: Body<'_>) {
    let epochs = Epochs { thread, id, name: "MPI_Win_free", modes: 0 };
    let on_stack = rank::with(|rank| rank.own_memory(id, thread.stack())).flatten();
    if let Some(fault) = on_stack.and_then(frames::fault_of_variable) {
        misuse(epochs.name, format!("the window's memory {fault}"), Some(id));
    }
    rank::with(|rank| rank.note_free(id));
    if epochs.collectively(true, body) {
        rank::with(|rank| rank.remove_window(id));
    }
}

impl Epochs<'_> {
    fn window<T>(self, body: impl FnOnce(&mut Window) -> T) -> Option<T> {
        rank::with(|rank| rank.windows.get_mut(&self.id).map(body))?
    }

    fn asserts(self, mode: c_int) -> bool {
        self.modes & mode != 0
    }

    fn misuse(self, cause: impl Into<String>) {
        misuse(self.name, cause.into(), Some(self.id));
    }

    /// Meets the other ranks first, where a mismatch can be named. But not if the engine is going to refuse the call.
    fn collectively(self, is_last: bool, body: Body<'_>) -> bool {
        let is_legal = rank::with(|rank| rank.open_call(self.id, is_last)).flatten().is_none();
        is_legal.then(|| self.meet());
        let is_done = body();
        (is_done && !is_legal).then(|| self.meet());
        is_done
    }

    fn meet(self) {
        let mpi = &library().abi.constants;
        rank::with(|rank| rank.complete(self.thread, self.id, None, Level::Remote));
        let Some((members, own, number)) = self.window(|window| {
            window.collectives += 1;
            (window.ranks(None), window.own, window.collectives)
        }) else {
            return;
        };
        let no_put = Vec::from_iter(self.asserts(mpi.mode_noput).then_some(own as u32));
        let (note, channel) = (
            Note { modes: self.modes, no_put, ..Note::default() },
            Channel::Collective(self.id, number),
        );
        let mut others = Vec::new();
        let no_put = exchange::meet(
            self.thread,
            (&members, own),
            channel,
            self.name,
            note,
            |rank, modes| others.push((rank, modes)),
        );
        for (rank, theirs) in others {
            for (mode, name) in [
                (mpi.mode_noprecede, "MPI_MODE_NOPRECEDE"),
                (mpi.mode_nosucceed, "MPI_MODE_NOSUCCEED"),
            ] {
                if self.asserts(mode) && theirs & mode == 0 {
                    self.misuse(format!(
                        "{name} must be asserted by all ranks or by none, and rank {rank} does not"
                    ));
                }
            }
        }
        self.window(|window| window.no_put = no_put);
    }

    fn fence(self, body: Body<'_>) {
        if self.asserts(library().abi.constants.mode_noprecede)
            && rank::with(|rank| rank.has_pending(self.id)) == Some(true)
        {
            self.misuse("MPI_MODE_NOPRECEDE is asserted, but this fence completes operations");
        }
        self.collectively(false, body);
    }

    fn post(self, origins: &[usize]) {
        let posted = rank::with(|rank| {
            let stamps =
                Some([rank.now(self.thread).own, rank.post(self.thread, self.id, origins)]);
            (
                rank.windows[&self.id].ranks(None),
                Note {
                    clock: rank.release(self.thread),
                    modes: self.modes,
                    stamps,
                    ..Note::default()
                },
            )
        });
        if let Some((ranks, note)) = posted {
            origins.iter().for_each(|&origin| {
                exchange::send(ranks[origin], Channel::Post(self.id), note.clone())
            });
        }
    }

    fn start(self, targets: &[usize]) {
        let mpi = &library().abi.constants;
        let Some((ranks, before)) =
            rank::with(|rank| (rank.windows[&self.id].ranks(None), rank.now(self.thread)))
        else {
            return;
        };
        let (mut ends, mut no_put, no_check) =
            (Vec::new(), Vec::new(), self.asserts(mpi.mode_nocheck));
        for &target in targets {
            let Note { clock, modes, stamps, .. } =
                exchange::receive(ranks[target], Channel::Post(self.id), self.name);
            let Some([posted, end]) = stamps else { continue };
            if no_check != (modes & mpi.mode_nocheck != 0) {
                self.misuse(format!("MPI_MODE_NOCHECK must be asserted both here and in rank {target}'s MPI_Win_post, or in neither"));
            } else if no_check && !before.knows(posted) {
                self.misuse(format!("MPI_MODE_NOCHECK is asserted, but nothing orders rank {target}'s MPI_Win_post before this call"));
            }
            ends.push((target, end));
            no_put.extend((modes & mpi.mode_noput != 0).then_some(target as u32));
            rank::with(|rank| rank.acquire(self.thread, &clock));
        }
        self.window(|window| {
            (window.started, window.no_put) = (Some(ends.into_iter().collect()), no_put)
        });
    }

    fn cells(self, target: Option<usize>, purposes: &[Purpose]) -> Vec<Cell> {
        let ranks = self.window(|window| window.ranks(target)).unwrap_or_default();
        ranks
            .into_iter()
            .flat_map(|rank| purposes.iter().map(move |&purpose| Cell::new(rank, self.id, purpose)))
            .collect()
    }

    fn release(self, to: &[Cell]) {
        rank::with(|rank| rank.release(self.thread)).inspect(|clock| cells::release(to, clock));
    }

    /// A lock follows the unlocks of those that exclude it. One that is not checked for orders nothing.
    fn lock(self, target: Option<usize>, is_exclusive: bool, no_check: bool) {
        let excluding =
            &[Purpose::ExclusiveUnlocks, Purpose::SharedUnlocks][..1 + usize::from(is_exclusive)];
        if !no_check {
            cells::acquire(self.thread, &self.cells(target, excluding));
        }
        let site = sites::of_call(self.name).site;
        rank::with(|rank| {
            rank.lock(self.thread, self.id, target, Kind::Lock { is_exclusive, no_check }, site)
        });
    }

    fn unlock(self, target: Option<usize>, body: Body<'_>) {
        let (kind, words) =
            rank::with(|rank| rank.unlock(self.thread, self.id, target)).flatten().unzip();
        if let Some(Kind::Lock { is_exclusive, no_check: false }) = kind {
            self.release(&self.cells(
                target,
                &[if is_exclusive { Purpose::ExclusiveUnlocks } else { Purpose::SharedUnlocks }],
            ));
        }
        body();
        cells::acquire(self.thread, &words.unwrap_or_default());
    }

    fn flush(self, target: Option<usize>, level: Level, body: Body<'_>) {
        let words = rank::with(|rank| rank.complete(self.thread, self.id, target, level));
        body();
        cells::acquire(self.thread, &words.unwrap_or_default());
    }
}
