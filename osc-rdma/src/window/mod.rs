//! A window: MPI's rules for one-sided calls. It knows nothing of how bytes move.
//!
//! Every operation passes [`Window::check`], which makes the value that a protocol starts from. An indexed call
//! has its own, in `indexed`.

mod active;
mod counters;
mod device;
mod distribution;
mod epoch;
mod indexed;
mod layer;
mod observe;
mod options;
mod passive;
mod routes;
mod setup;
mod shortcut;

use std::{
    ptr,
    sync::{Arc, Mutex},
};

use self::{
    active::{Active, ActiveState},
    counters::{Counters, KnownNumbers},
    epoch::{Access, Epochs},
    passive::Passive,
    setup::{Bindings, Storage},
};
pub use self::{
    indexed::{IndexedCall, Indices, RowObserver, RowOperation},
    layer::{Invocation, Rma, Synchronisation},
    observe::Route,
    options::{Hints, Memory, Preference},
    passive::LockKind,
    shortcut::MappedRank,
};
use crate::{
    btl::Posted,
    completion::{FlushLevel, RequestId},
    engine::Engine,
    error::{Error, Result},
    layout::{Buffer, Footprint, Layout},
    memory::OnDevice,
    operation::{Action, Checked, Operand, Operation, Outgoing, TargetBuffer},
    peers::Peer,
    platform::Collective,
    protocol::{Mode, Origin},
    reduce::{Element, Op, Reduction},
    span::Span,
    statistics::MAPPED,
};

/// The target buffer of an operation.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// The rank that owns it.
    pub rank: usize,
    /// In that rank's displacement units; an address in a dynamic window.
    pub displacement: isize,
    /// The number of instances of `layout`.
    pub count: usize,
    /// Their datatype.
    pub layout: &'a Layout,
}

/// One of MPI's operations, with its buffers at the origin.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Call<'a> {
    Put {
        origin: Buffer<'a>,
    },
    Get {
        result: Buffer<'a>,
    },
    Accumulate {
        origin: Buffer<'a>,
        op: Op,
    },
    /// Also `MPI_Fetch_and_op`. [`Op::NoOp`] ignores `origin`.
    GetAccumulate {
        origin: Buffer<'a>,
        result: Buffer<'a>,
        op: Op,
    },
    /// Each points to one element of the target's datatype.
    CompareSwap {
        origin: *const u8,
        compare: *const u8,
        result: *mut u8,
    },
}

/// The variants that every operation has.
#[derive(Clone, Copy, Default)]
pub struct CallOptions {
    /// The target's counter to add one to, behind the data. The operation then needs no flush to arrive.
    pub notify: Option<usize>,
    /// Whether the call must not wait for its target. [`Window::watch`] tells when it is complete.
    pub is_request: bool,
    /// Which of its buffers are in device memory, if that is known, which saves asking the device.
    pub on_device: Option<OnDevice>,
}

/// One rank's handle on a window.
///
/// End it with [`close`](Self::close), then drop it. Dropping alone involves no other rank, and is right
/// only once none of them uses the window any more.
pub struct Window {
    epochs: Epochs,
    active: ActiveState,
    counters: KnownNumbers,
    no_locks: bool,
    scratch: Mutex<Option<Box<indexed::Scratch>>>,
    // The order of these three is the order of teardown: stop serving, deregister and unmap, free.
    origin: Origin,
    bindings: Bindings,
    storage: Storage,
}

/// The window and its memory.
impl Window {
    /// Creates a window together with the other ranks. It fails on all of them or on none.
    ///
    /// # Safety
    /// [`Memory::Given`] must stay readable and writable until the window is dropped. Unless the runtime
    /// [is threaded](crate::Runtime::is_threaded), calls on the window must not overlap.
    pub unsafe fn new(
        engine: &Arc<Engine>,
        ranks: &dyn Collective,
        memory: Memory,
        disp_unit: usize,
        hints: Hints,
    ) -> Result<Self> {
        // SAFETY: the caller keeps the memory for as long as the window, which drops these in order.
        let (origin, bindings, storage) =
            unsafe { setup::create(engine, ranks, memory, disp_unit, hints) }?;
        Ok(Self {
            epochs: Epochs::new(ranks.size(), origin.is_threaded(), engine.pool.config.lenient),
            active: ActiveState::new(storage.control, ranks.size()),
            counters: KnownNumbers::default(),
            no_locks: hints.no_locks,
            scratch: Mutex::default(),
            origin,
            bindings,
            storage,
        })
    }

    /// Waits until no rank uses the window any more. Fails, and leaves it usable, inside an epoch.
    pub fn close(&self) -> Result<()> {
        self.active().check_posted("Win_free", false)?;
        match self.epochs.access.load() {
            Access::Closed | Access::AfterFence => {}
            Access::Started => return Err(Access::Started.forbids("Win_free")),
            open => self.epochs.tolerate(open.forbids("Win_free"))?,
        }
        if self.epochs.access.load().is_passive() {
            self.passive().unlock_any()?;
        }
        self.origin.complete_unflushed(None);
        self.origin.await_all_operations(FlushLevel::Remote)?;
        self.bindings.unmap_devices();
        self.active().barrier(0)
    }

    /// This rank's memory. It is empty in a dynamic window.
    pub fn memory(&self) -> Span {
        self.storage.memory
    }

    /// A rank's memory and displacement unit, or an empty span if it cannot be reached by loads and
    /// stores. With no rank named, the first that is not empty.
    pub fn shared_query(&self, rank: Option<usize>) -> Result<(Span, usize)> {
        let table = &self.origin.table;
        let view = |rank: usize| match (self.storage.views.get(rank), table.peer(rank)) {
            (Some(&view), _) => view,
            _ if rank == table.rank => self.storage.memory,
            (_, &Peer { memory: Some(start), size: size @ 1.., .. }) => {
                Span::new(start.as_ptr(), size as usize)
            }
            _ => Span::EMPTY,
        };
        let rank =
            rank.or_else(|| (0..table.ranks()).find(|&rank| !view(rank).is_empty())).unwrap_or(0);
        self.origin.peer(rank).map(|peer| (view(rank), peer.disp_unit as usize))
    }

    /// Exposes more memory in a dynamic window. Peers may use it as soon as this returns.
    ///
    /// # Safety
    /// `memory` must stay readable and writable until it is detached or the window is dropped.
    pub unsafe fn attach(&self, memory: Span) -> Result<()> {
        self.origin.attach(memory)
    }

    /// Withdraws the region that was attached at `start`. An operation that starts after this returns is refused.
    pub fn detach(&self, start: *const u8) -> Result<()> {
        self.origin.detach(start.addr())
    }

    /// Says whether this rank's accumulates on the same bytes must take effect in order, as at first.
    pub fn order_accumulates(&self, are_ordered: bool) -> Result<()> {
        self.origin.order_accumulates(are_ordered)
    }

    /// How operations reach a rank: `"mapped"`, or the name of a BTL.
    pub fn path(&self, rank: usize) -> Result<&'static str> {
        let table = &self.origin.table;
        let peer = self.origin.peer(rank)?;
        let is_mapped = peer.memory.is_some() || table.device_memory(rank).is_some();
        Ok(if is_mapped { MAPPED } else { table.btl(peer).name })
    }

    /// The protocol table for a rank: a line for each rule, with tabs between operations, sizes and protocol.
    pub fn protocols(&self, rank: usize) -> Result<String> {
        self.origin.peer(rank).map(|peer| self.origin.table.kind(peer).to_string())
    }
}

/// Operations.
impl Window {
    /// Starts an operation.
    ///
    /// # Safety
    /// Its buffers must be valid for their datatypes until it is locally complete, and a result buffer must
    /// not be touched until then.
    pub unsafe fn issue(
        &self,
        call: Call<'_>,
        target: Target<'_>,
        options: CallOptions,
    ) -> Result<()> {
        let check_counter = |index| self.counters().check(target.rank, index);
        let notify = options.notify.map(check_counter).transpose()?;
        let peer = self.origin.peer(target.rank)?;
        // SAFETY: here and below, the caller's promise.
        let error = match unsafe { self.check(peer, call, target, notify, false, footprint) } {
            Ok(checked) => return self.start(target.rank, peer, checked, options),
            Err(error) => error,
        };
        // SAFETY: see above.
        let checked = match unsafe { self.check(peer, call, target, notify, true, footprint) } {
            Ok(passed) => self.epochs.tolerate(error).map(|()| passed)?,
            Err(remaining) => return Err(if self.epochs.is_lenient { remaining } else { error }),
        };
        self.start(target.rank, peer, checked, options)?;
        // No later call is sure to complete an operation that is in no epoch.
        if self.epochs.admit(target.rank) {
            Ok(())
        } else {
            self.origin.flush(target.rank, peer, FlushLevel::Remote)
        }
    }

    /// As [`issue`](Self::issue), for the usual operation: a correct one on consecutive elements. For any
    /// other it does nothing. With one shape to handle and no error to describe, it inlines to little.
    ///
    /// # Safety
    /// As for [`issue`](Self::issue), and every buffer must have the target's datatype and count.
    #[inline(always)]
    pub unsafe fn try_issue(
        &self,
        call: Call<'_>,
        target: Target<'_>,
        is_request: bool,
    ) -> Option<Result<(), Box<Error>>> {
        let peer = self.origin.find(target.rank)?;
        // SAFETY: the caller's promise.
        let checked = unsafe { self.check_run(peer, call, target) }?;
        let mode = Mode { is_request, is_indexed: false, on_device: None };
        Some(self.origin.start(target.rank, peer, checked, mode))
    }

    /// # Safety
    /// As for [`try_issue`](Self::try_issue).
    #[inline(always)]
    unsafe fn check_run<'a>(
        &self,
        peer: &Peer,
        call: Call<'a>,
        target: Target<'a>,
    ) -> Option<Checked<'a>> {
        let len @ 1.. = target.layout.run_len(target.count)? else { return None };
        let run = Footprint { len, low: 0, high: len as isize, contiguous: true };
        // SAFETY: the caller's promise. The check's errors own nothing, and dropping one would have it built.
        unsafe { self.check(peer, call, target, None, false, |_, _| Ok(run)) }
            .map_err(std::mem::forget)
            .ok()
    }

    /// The one check of an operation on `peer`: its epoch, range, sizes and types. Being lenient never relaxes
    /// the range or the sizes.
    ///
    /// # Safety
    /// As for [`issue`](Self::issue), with the footprints that `measure` gives.
    #[inline(always)]
    unsafe fn check<'a>(
        &self,
        peer: &Peer,
        call: Call<'a>,
        Target { rank, displacement, count, layout }: Target<'a>,
        notify: Option<u8>,
        is_lenient: bool,
        measure: impl Fn(&Layout, usize) -> Result<Footprint>,
    ) -> Result<Checked<'a>> {
        if !self.epochs.admit(rank) && !is_lenient {
            return Err(Error::NoEpoch { target: rank });
        }

        let Footprint { len: size, low, high, contiguous } = measure(layout, count)?;
        let (offset, overflows) = displacement.overflowing_mul(peer.disp_unit as isize);
        let is_inside = !overflows
            && offset >= 0
            && offset.checked_add(low).is_some_and(|start| start >= 0)
            && (offset.cast_unsigned().wrapping_add_signed(high) as u64) <= peer.size;
        // The owner of a dynamic window does the checking.
        if !is_inside && !self.origin.is_dynamic() && size > 0 {
            return Err(out_of_range(rank, peer, displacement, low, high));
        }
        let offset = offset as u64;
        let target = match contiguous {
            true => TargetBuffer { offset: offset.wrapping_add_signed(low as i64), shape: None },
            false => TargetBuffer { offset, shape: Some((layout, count)) },
        };

        // Data may be shorter than the buffer that takes it, as with a send and a receive.
        let fit = |from: usize, to: usize| {
            if from <= to { Ok(()) } else { Err(Error::SizeMismatch { target: rank, from, to }) }
        };
        let (mut origin, mut result, mut compare) = (Operand::UNUSED, Operand::UNUSED, ptr::null());
        let (element, mut len) = (layout.element(), size);
        if let Call::Get { result: buffer } | Call::GetAccumulate { result: buffer, .. } = call {
            let footprint = measure(buffer.layout, buffer.count)?;
            fit(size, footprint.len)?;
            result = Operand::new(buffer, footprint);
        }
        let source = match call {
            Call::Get { .. }
            | Call::GetAccumulate { op: Op::NoOp, .. }
            | Call::CompareSwap { .. } => None,
            Call::Put { origin }
            | Call::Accumulate { origin, .. }
            | Call::GetAccumulate { origin, .. } => Some(origin),
        };
        if let Some(buffer) = source {
            let footprint = measure(buffer.layout, buffer.count)?;
            (origin, len) = (Operand::new(buffer, footprint), footprint.len);
            if len > size || len < size && matches!(call, Call::GetAccumulate { .. }) {
                return Err(Error::SizeMismatch { target: rank, from: len, to: size });
            }
        }

        let taken_as = if is_lenient { self.reinterpret(call, element) } else { element };
        let action = match call {
            Call::Put { .. } => Action::Put,
            Call::Get { .. } => Action::Get,
            Call::Accumulate { op, .. } | Call::GetAccumulate { op, .. } => {
                let given = source.map_or(element, |buffer| buffer.layout.element());
                match (Reduction::new(op, taken_as.filter(|_| given == element)), call) {
                    (Some(reduction), Call::Accumulate { .. }) => Action::Accumulate(reduction),
                    (Some(reduction), _) => Action::GetAccumulate(reduction),
                    // With no data it does not matter what would be done.
                    (None, _) if len == 0 => Action::Put,
                    (None, _) => {
                        return Err(Error::UndefinedOp {
                            target: rank,
                            op,
                            origin: given,
                            element,
                        });
                    }
                }
            }
            Call::CompareSwap { origin: new, compare: expected, result: old } => {
                (origin, compare, result) =
                    (Operand::Run(new.cast_mut()), expected, Operand::Run(old));
                match taken_as.filter(|element| {
                    element.is_comparable() && contiguous && element.size() == size
                }) {
                    Some(element) => Action::CompareSwap(element),
                    None => return Err(Error::NotComparable { target: rank, element }),
                }
            }
        };
        let operation = Operation { action, origin, compare, result, len };
        // SAFETY: the target buffer is in range, the operands have room for `len` bytes, and the caller keeps them.
        Ok(unsafe { Checked::new(Outgoing { operation, target, notify }) })
    }

    /// What a lenient window takes an element for: bytes to compute with and floats to compare are unsigned
    /// integers, unless the NIC and a CPU would then both work on them.
    fn reinterpret(&self, call: Call<'_>, element: Option<Element>) -> Option<Element> {
        let (element, by_nic) = (element?, self.origin.table.nic_atomics);
        let is_refused = match call {
            Call::Accumulate { op, .. } | Call::GetAccumulate { op, .. } => {
                element == Element::Byte && Reduction::new(op, Some(element)).is_none()
            }
            _ => !element.is_comparable(),
        };
        let unsigned = element
            .as_unsigned()
            .filter(|&unsigned| is_refused && by_nic.has(unsigned) == by_nic.has(element));
        unsigned.or(Some(element))
    }

    fn start(
        &self,
        rank: usize,
        peer: &Peer,
        checked: Checked<'_>,
        options: CallOptions,
    ) -> Result<()> {
        let mode = Mode {
            is_request: options.is_request,
            is_indexed: false,
            on_device: options.on_device,
        };
        match (checked.operation.len, checked.notify) {
            (0, None) => Ok(()),
            (0, Some(counter)) => self.origin.notify(rank, counter, mode),
            _ => self.origin.start(rank, peer, checked, mode).map_err(|error| *error),
        }
    }

    /// Whether all operations on a rank are locally complete. If not, and a request is named,
    /// [`Engine::finished_request`] gives it once they are.
    #[inline]
    pub fn watch(&self, rank: usize, request: Option<RequestId>) -> Result<Posted> {
        self.origin.test_local(rank, self.origin.peer(rank)?, request)
    }
}

/// Synchronisation.
impl Window {
    /// The calls of active-target epochs.
    #[inline]
    pub fn active(&self) -> Active<'_> {
        Active { origin: &self.origin, epochs: &self.epochs, state: &self.active }
    }

    /// The calls of passive-target epochs.
    #[inline]
    pub fn passive(&self) -> Passive<'_> {
        Passive { origin: &self.origin, epochs: &self.epochs, no_locks: self.no_locks }
    }

    /// `MPI_Win_flush`.
    #[inline]
    pub fn flush(&self, rank: usize) -> Result<()> {
        self.flush_one(rank, FlushLevel::Remote)
    }

    /// `MPI_Win_flush_local`.
    #[inline]
    pub fn flush_local(&self, rank: usize) -> Result<()> {
        self.flush_one(rank, FlushLevel::Local)
    }

    /// `MPI_Win_flush_all`.
    #[inline]
    pub fn flush_all(&self) -> Result<()> {
        self.flush_every("Win_flush_all", FlushLevel::Remote)
    }

    /// `MPI_Win_flush_local_all`.
    #[inline]
    pub fn flush_local_all(&self) -> Result<()> {
        self.flush_every("Win_flush_local_all", FlushLevel::Local)
    }

    #[inline(always)]
    fn flush_one(&self, rank: usize, level: FlushLevel) -> Result<()> {
        let peer = self.origin.peer(rank)?;
        if !self.epochs.is_locked(rank) {
            self.epochs.tolerate(Error::NotLocked { target: rank })?;
        }
        self.origin.note_synchronisation();
        self.origin.flush(rank, peer, level)
    }

    #[inline(always)]
    fn flush_every(&self, call: &'static str, level: FlushLevel) -> Result<()> {
        let access = self.epochs.access.load();
        if !access.is_passive() {
            self.epochs.tolerate(access.forbids(call))?;
        }
        self.origin.note_synchronisation();
        self.origin.flush_all(level)
    }

    /// `MPI_Win_sync`.
    #[inline]
    pub fn sync(&self) {
        self.origin.note_synchronisation();
        self.origin.sync();
    }

    /// The counters of notified access.
    #[inline]
    pub fn counters(&self) -> Counters<'_> {
        Counters { active: self.active(), control: self.storage.control, known: &self.counters }
    }
}

#[inline]
fn footprint(layout: &Layout, count: usize) -> Result<Footprint> {
    match layout.footprint(count) {
        Some(footprint) => Ok(footprint),
        None => Err(Error::CountOverflow { count }),
    }
}

#[inline]
fn out_of_range(target: usize, peer: &Peer, displacement: isize, low: isize, high: isize) -> Error {
    if displacement < 0 {
        return Error::NegativeDisplacement { target, displacement };
    }
    let offset = displacement as i128 * i128::from(peer.disp_unit);
    let (start, end) = (offset + low as i128, offset + high as i128);
    Error::OutOfRange { target, displacement, unit: peer.disp_unit, start, end, size: peer.size }
}
