//! Host memory that every GPU can reach.
//!
//! We map it and the driver only registers it, so that it outlives a reset of the GPU. Giving it back would
//! wait for running kernels, so it is kept for the next use.

use std::{
    collections::BTreeMap,
    ptr,
    sync::{Arc, Mutex},
};

use memmap2::{Advice, MmapMut, MmapRaw};
use osc_rdma::memory::{Allocation, DeviceError, Span};

use crate::{
    context::Context,
    driver::{Result, call},
    sync::lock,
};

/// The least that is registered at a time, and what the engine mostly asks for.
const BLOCK_LEN: usize = 1 << 20;
const MIN_LEN: usize = 256;

/// So much is registered beforehand, since the driver may keep out those who serve peers and kernels. Credit
/// bounds what arrives to 48 MiB, and a proxy bounds what it has under way.
const RESERVE: usize = 64 << 20;

pub(crate) struct PinnedPool {
    /// The one that registers it, for all.
    pub(crate) context: Arc<Context>,
    /// The parts that are not in use, by their length, which is a power of two.
    unused: Mutex<BTreeMap<usize, Vec<Span>>>,
    mappings: Mutex<Vec<MmapRaw>>,
}

impl PinnedPool {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self { context, unused: Mutex::default(), mappings: Mutex::default() }
    }

    /// At least `len` bytes, aligned to 256. Only if none are left does it call the driver.
    pub(crate) fn allocate(self: &Arc<Self>, len: usize) -> Result<Allocation> {
        loop {
            if let Some(allocation) = self.allocate_registered(len) {
                return Ok(allocation);
            }
            self.grow(len.next_power_of_two().max(BLOCK_LEN), 1)?;
        }
    }

    /// The same, unless that would call the driver.
    pub(crate) fn allocate_registered(self: &Arc<Self>, len: usize) -> Option<Allocation> {
        let span = self.take(len.next_power_of_two().max(MIN_LEN))?;
        // SAFETY: nobody else gets the part before its owner is dropped, which keeps it mapped.
        Some(unsafe { Allocation::new(span, Loan(self.clone(), span)) })
    }

    /// Sees to it that the reserve can be had in blocks without a call of the driver.
    pub(crate) fn reserve(&self) -> Result<()> {
        let unused = lock(&self.unused).get(&BLOCK_LEN).map_or(0, Vec::len);
        match (RESERVE / BLOCK_LEN).saturating_sub(unused) {
            0 => Ok(()),
            lacking => self.grow(BLOCK_LEN, lacking),
        }
    }

    /// Whether `address` is in its memory.
    pub(crate) fn contains(&self, address: usize) -> bool {
        let has = |all: &MmapRaw| address.wrapping_sub(all.as_ptr().addr()) < all.len();
        lock(&self.mappings).iter().any(has)
    }

    fn take(&self, len: usize) -> Option<Span> {
        let mut unused = lock(&self.unused);
        if len < BLOCK_LEN && unused.get(&len).is_none_or(Vec::is_empty) {
            let block = unused.get_mut(&BLOCK_LEN)?.pop()?;
            unused.insert(len, cut(block, len).collect());
        }
        unused.get_mut(&len)?.pop()
    }

    fn grow(&self, len: usize, count: usize) -> Result<()> {
        const PORTABLE_AND_MAPPED: u32 = 1 | 2;
        let (driver, _entered) = (&self.context.driver, self.context.enter()?);
        let failure = |cause| DeviceError(format!("cannot map memory for the GPU: {cause}"));
        let mapping = MmapRaw::from(MmapMut::map_anon(len * count).map_err(failure)?);
        // After a fork, the parent's next store could move a page away from the GPU.
        _ = mapping.advise(Advice::DontFork);
        let (all, mut on_device) = (Span::new(mapping.as_mut_ptr(), len * count), ptr::null_mut());
        // SAFETY: the mapping stays for as long as the pool, which only a reset ends.
        unsafe {
            call!(driver, cuMemHostRegister_v2(all.start(), all.len(), PORTABLE_AND_MAPPED))?;
            lock(&self.mappings).push(mapping);
            call!(driver, cuMemHostGetDevicePointer_v2(&mut on_device, all.start(), 0))?;
        }
        if on_device != all.start() {
            return Err(DeviceError("this GPU cannot use the host's addresses".into()));
        }
        lock(&self.unused).entry(len).or_default().extend(cut(all, len));
        Ok(())
    }
}

fn cut(all: Span, len: usize) -> impl Iterator<Item = Span> {
    (0..all.len()).step_by(len).filter_map(move |start| all.slice(start, len))
}

struct Loan(Arc<PinnedPool>, Span);

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.0.unused).entry(self.1.len()).or_default().push(self.1);
    }
}
