//! The memory behind a window: this rank's part, and its control block.

use std::{alloc, ptr::NonNull};

use smallvec::SmallVec;

use super::{
    modex::Survey,
    published::{SHARE_LEN, decode_share, encode_share},
    round::{Failure, agree, agreed_failure, exchange},
};
use crate::{
    btl::BtlError,
    control::Control,
    engine::Engine,
    error::{ErrorClass, Result},
    memory::{RemapWatch, Share, SharedMemory},
    platform::Collective,
    span::{Allocation, Span},
    window::options::Memory,
};

/// New window memory starts on a cache line, so that vector code runs at full speed.
const LEAST_ALIGN: usize = 64;

pub(in crate::window) struct Storage {
    pub(in crate::window) memory: Span,
    pub(in crate::window) control: Control,
    /// Every rank's memory in a shared window, else nothing.
    pub(in crate::window) views: Box<[Span]>,
    /// It goes before the control block, which it may write to.
    remap_watch: Option<RemapWatch>,
    /// The control block's first. In a shared window, the mappings of the others' memory too.
    allocations: SmallVec<[Allocation; 2]>,
    /// What private memory has taken the place of, until it is sure that no peer will map that.
    displaced: Option<Allocation>,
}

impl Storage {
    /// Makes what a rank can make alone: all but the memory of a shared window.
    pub(super) fn new(engine: &Engine, ranks: usize, memory: Memory) -> Result<Self, Failure> {
        let is_dynamic = matches!(memory, Memory::Dynamic);
        let len = Control::len(ranks, is_dynamic);
        let block = allocate(engine, len, Control::ALIGN, SharedMemory::allocate_hidden)?;
        let start =
            NonNull::new(block.span().start()).expect("an allocation is not at address zero");
        // SAFETY: the block is new zeros that fit, and the window drops its storage last.
        let control = unsafe { Control::initialize(start, ranks, is_dynamic) };
        let mut storage = Self {
            memory: Span::EMPTY,
            control,
            views: Box::default(),
            allocations: SmallVec::new(),
            remap_watch: None,
            displaced: None,
        };
        storage.allocations.push(block);
        match memory {
            Memory::Given(span) => storage.memory = span,
            Memory::Allocate { len: len @ 1.., align } => {
                storage.memory = storage.keep(allocate(engine, len, align, SharedMemory::allocate)?)
            }
            Memory::AllocateOnDevice { len: len @ 1.., align } => {
                storage.memory = storage.keep(allocate_on_device(engine, len, align)?)
            }
            Memory::Allocate { .. }
            | Memory::AllocateOnDevice { .. }
            | Memory::Shared { .. }
            | Memory::Dynamic => {}
        }
        Ok(storage)
    }

    fn keep(&mut self, allocation: Allocation) -> Span {
        let span = allocation.span();
        self.allocations.push(allocation);
        span
    }

    /// Swaps newly allocated memory for private memory if no peer will map it, or back. Private memory is faster, and a
    /// forked child gets a snapshot of it, as on stock Open MPI.
    pub(super) fn set_private(&mut self, engine: &Engine, align: usize, is_private: bool) {
        let shared = engine.shared_memory.as_ref().filter(|_| !self.memory.is_empty());
        let other = match (is_private, &self.displaced) {
            (true, None) => shared.and_then(|it| it.allocate_private(self.memory.len(), align)),
            (true, Some(_)) => None,
            (false, _) => self.displaced.take(),
        };
        if let Some(other) = other {
            self.displaced = self.allocations.pop().filter(|_| is_private);
            self.memory = self.keep(other);
            self.views.fill(self.memory);
        }
    }

    pub(super) fn settle(&mut self) {
        self.displaced = None;
    }

    /// Says whether neighbours will map the memory that the program gave.
    pub(super) fn watch_remaps(&mut self, engine: &Engine, is_mapped: bool) {
        let (shared, control) = (engine.shared_memory.as_ref(), self.control);
        let watch = || shared?.watch_remaps(self.memory, Box::new(move || control.note_remap()));
        self.remap_watch = is_mapped.then(|| self.remap_watch.take().or_else(watch)).flatten();
    }

    /// How peers can map the control block and the memory. New neighbours also need [`Self::export_control`].
    pub(super) fn locate(&self, engine: &Engine) -> (Option<Share>, Option<Share>) {
        let locate = |new: &Allocation| engine.shared_memory.as_ref()?.locate(new.span());
        let memory = self.allocations.get(1).map_or_else(|| export(engine, self.memory), locate);
        (locate(&self.allocations[0]), memory)
    }

    pub(super) fn export_control(&self, engine: &Engine) -> Option<Share> {
        export(engine, self.allocations[0].span())
    }

    /// Makes the memory of a shared window, and maps all of it on every rank.
    pub(super) fn share(
        &mut self,
        engine: &Engine,
        ranks: &dyn Collective,
        survey: &Survey,
        align: usize,
    ) -> Result<()> {
        if let Some(rank) = survey.elsewhere {
            return Err(agreed_failure(
                ErrorClass::RmaShared,
                format!("ranks 0 and {rank} cannot share memory"),
            ));
        }
        let sizes =
            || (0..ranks.size()).map(|rank| survey.shared_lens.get(rank).map_or(0, |&len| len));
        let contiguous = survey.contiguous;
        // The size of the segment that each rank allocates.
        let mut segments: Vec<_> = sizes().collect();
        if contiguous {
            segments.fill(0);
            segments[0] = sizes().fold(0, usize::saturating_add);
        }

        let own = match segments[ranks.rank()] {
            0 => Ok(Span::EMPTY),
            len if ranks.size() == 1 => {
                allocate(engine, len, align, SharedMemory::allocate).map(|own| self.keep(own))
            }
            len => allocate_shareable(engine, len, align).map(|own| self.keep(own)),
        };
        let own = own.map(|span| {
            let mut said = Vec::new();
            encode_share(export(engine, span), &mut said);
            (span, said)
        });
        let (own, shares) = exchange(ranks, SHARE_LEN, own)?;
        let share = |rank| shares.read(rank, decode_share);
        let mut map = |rank: usize| match (segments[rank], share(rank), &engine.shared_memory) {
            _ if rank == ranks.rank() => Ok(own),
            (0, ..) => Ok(Span::EMPTY),
            (len, Some(share), Some(shared)) => shared
                .attach_block(&share, len)
                .map(|mapping| self.keep(mapping))
                .map_err(|cause| cause.to_string()),
            _ => Err("it got no shareable memory".into()),
        };
        let failure = |rank, cause| {
            Failure::new(ErrorClass::RmaShared, format!("cannot map rank {rank}: {cause}"))
        };
        let mapped =
            (0..ranks.size()).map(|rank| map(rank).map_err(|cause| failure(rank, cause))).collect();
        self.views = agree(ranks, mapped)?;

        if contiguous {
            let mut next = self.views[0].start();
            for (view, size) in self.views.iter_mut().zip(sizes()) {
                *view = Span::new(next, size);
                next = next.wrapping_add(size);
            }
        }
        self.memory = self.views[ranks.rank()];
        Ok(())
    }
}

fn export(engine: &Engine, span: Span) -> Option<Share> {
    engine.shared_memory.as_ref().filter(|_| !span.is_empty())?.export(span)
}

fn allocate_on_device(engine: &Engine, len: usize, align: usize) -> Result<Allocation, Failure> {
    let failure = |cause: &dyn std::fmt::Display| {
        Failure::new(
            ErrorClass::NoMem,
            format!("cannot allocate {len} bytes on the device: {cause}"),
        )
    };
    let device = engine.device.as_ref().ok_or_else(|| failure(&"there is none"))?;
    device.allocate(len, align.max(LEAST_ALIGN)).map_err(|cause| failure(&cause))
}

/// For memory that peers must map.
fn allocate_shareable(engine: &Engine, len: usize, align: usize) -> Result<Allocation, Failure> {
    let shared = engine.shared_memory.as_ref();
    let shared =
        shared.ok_or_else(|| Failure::new(ErrorClass::RmaShared, "no memory is shareable"))?;
    shared.allocate(len, align.max(LEAST_ALIGN)).map_err(|cause| {
        Failure::new(ErrorClass::NoMem, format!("cannot allocate {len} bytes: {cause}"))
    })
}

/// Shareable memory if there is any, else private memory, which peers reach through a BTL.
fn allocate(
    engine: &Engine,
    len: usize,
    align: usize,
    from_heap: fn(&(dyn SharedMemory + 'static), usize, usize) -> Result<Allocation, BtlError>,
) -> Result<Allocation, Failure> {
    let align = align.max(LEAST_ALIGN);
    let failure = |cause: &str| {
        Failure::new(ErrorClass::NoMem, format!("cannot allocate {len} bytes{cause}"))
    };
    let layout = alloc::Layout::from_size_align(len, align)
        .map_err(|_| failure(&format!(" aligned to {align}")))?;
    let refusal = match engine.shared_memory.as_deref().map(|heap| from_heap(heap, len, align)) {
        Some(Ok(allocation)) => return Ok(allocation),
        Some(Err(cause)) => format!(": {cause}"),
        None => String::new(),
    };
    tracing::info!(len, "no shareable memory, so trying private memory{refusal}");
    // SAFETY: no caller asks for zero bytes.
    let span = Span::new(unsafe { alloc::alloc_zeroed(layout) }, len);
    if span.start().is_null() {
        return Err(failure(&refusal));
    }
    // SAFETY: the memory stays until `Private` frees it.
    Ok(unsafe { Allocation::new(span, Private(span, layout)) })
}

struct Private(Span, alloc::Layout);

impl Drop for Private {
    fn drop(&mut self) {
        // SAFETY: `allocate` got the span from the global allocator, with this layout.
        unsafe { alloc::dealloc(self.0.start(), self.1) }
    }
}
