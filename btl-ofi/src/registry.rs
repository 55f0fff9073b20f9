//! Registered memory, shared by page range.
//!
//! A region lives as long as it has a user. Only a cache that hears of freed memory, the provider's or
//! ours, may keep it for later. A window's region takes on new users only while one that spans all its
//! pages remains. Once those have left, some pages may be unmapped and mapped anew, and it would still
//! lead to the old ones.

use std::{collections::BTreeMap, ops::Range, os::fd::BorrowedFd, time::Instant};

use osc_rdma::{
    btl::{BtlError, DeviceKey, DevicePages, Key, Registration},
    memory::Span,
};
use slab::Slab;
use smallvec::SmallVec;

use crate::{
    cache::Cache,
    device_buffers::DeviceBuffers,
    fabric::{Access, Descriptor, Local, MemoryRegion, Modes, Rail, Remote},
    keys::KeyLayout,
    releases::Releases,
};

/// Set in the published address of device memory, whose writes an origin has to flush.
pub const ON_DEVICE: u64 = 1 << 63;

/// Local memory that operations may name.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// The bytes.
    pub span: Span,
    /// `None` where the provider takes any memory.
    region: Option<usize>,
}

impl Operand {
    /// The `len` bytes from `offset`, which lie inside.
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self { span: self.span.slice(offset, len).expect("a part lies inside its operand"), ..self }
    }
}

struct Region {
    rails: SmallVec<[MemoryRegion; 1]>,
    addresses: Range<usize>,
    key: Key,
    users: usize,
    /// The windows among the users that span all its pages.
    spanning_users: usize,
}

/// All the registrations of a transport.
pub struct Registry {
    regions: Slab<Region>,
    /// The regions that take on new users, by first and last address.
    shareable: BTreeMap<(usize, usize), usize>,
    /// It counts as a user of each of its regions, and stays empty without `releases`.
    cache: Cache,
    /// It counts as a user too.
    device_buffers: DeviceBuffers,
    releases: Option<Releases>,
    modes: Modes,
    page: usize,
}

impl Registry {
    /// An empty registry for rails with these modes. With `releases`, it caches origin buffers.
    pub fn new(modes: Modes, releases: Option<Releases>, device_buffers: DeviceBuffers) -> Self {
        // SAFETY: the call has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let (regions, shareable, cache) = Default::default();
        Self { regions, shareable, cache, device_buffers, releases, modes, page }
    }

    /// Whether local operands have to be registered.
    pub fn registers_operands(&self) -> bool {
        self.modes.local
    }

    /// How keys are packed.
    pub fn keys(&self) -> KeyLayout {
        KeyLayout::new(self.modes)
    }

    /// Opens memory to peers.
    ///
    /// # Safety
    /// It must stay readable and writable until [`deregister`](Self::deregister).
    pub unsafe fn register(
        &mut self,
        rails: &[Rail],
        memory: Span,
    ) -> Result<Registration, BtlError> {
        let start = memory.start().addr();
        let pages = self.pages(start, memory.len());
        let id = match self.share(&pages) {
            Some(id) => id,
            None => {
                let whole = Span::new(memory.start().with_addr(pages.start), pages.len());
                // SAFETY: protection goes by pages, and peers name only the bytes that we publish.
                unsafe { self.new_region(rails, whole, Access::Window) }?
            }
        };
        let region = &mut self.regions[id];
        if region.addresses == pages {
            region.spanning_users += 1;
            self.shareable.insert((pages.start, pages.end), id);
        }
        Ok(self.registration(id, memory))
    }

    fn registration(&self, id: usize, memory: Span) -> Registration {
        let region = &self.regions[id];
        let origin = if self.modes.virtual_addresses { 0 } else { region.addresses.start };
        let (base, len) = ((memory.start().addr() - origin) as u64, memory.len() as u64);
        Registration { id: id as u64, base, len, key: region.key }
    }

    /// As [`register`](Self::register), for device memory within `pages`. It shares no region.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn register_device(
        &mut self,
        rails: &[Rail],
        memory: Span,
        pages: DevicePages,
        dma_buf: Option<BorrowedFd<'_>>,
    ) -> Result<Registration, BtlError> {
        // SAFETY: the caller's promise, and peers name only the bytes that we publish.
        let id = unsafe { self.new_device_region(rails, pages, dma_buf, Access::Window) }?;
        let registration = self.registration(id, memory);
        Ok(Registration { base: registration.base | ON_DEVICE, ..registration })
    }

    /// Registers an origin buffer in device memory, unless another thread just has.
    pub fn register_device_buffer(
        &mut self,
        rails: &[Rail],
        pages: DevicePages,
        dma_buf: Option<BorrowedFd<'_>>,
    ) -> Result<DeviceKey, BtlError> {
        if let Some(Ok(key)) = self.device_buffers.find(pages) {
            return Ok(key);
        }
        // SAFETY: no peer learns its key, and each local operation vouches for its own bytes.
        let region = unsafe { self.new_device_region(rails, pages, dma_buf, Access::DeviceOrigin) };
        self.device_buffers.insert(pages, region)
    }

    /// What that has given, if it is still kept.
    pub fn find_device_buffer(
        &mut self,
        pages: DevicePages,
    ) -> Option<Result<DeviceKey, BtlError>> {
        self.device_buffers.find(pages)
    }

    /// Closes the device buffers that are out of use, and returns whether others remain.
    #[inline]
    pub fn expire_device_buffers(&mut self) -> bool {
        if !self.device_buffers.is_empty() {
            self.device_buffers.expire(Instant::now()).into_iter().for_each(|id| self.leave(id));
        }
        !self.device_buffers.is_empty()
    }

    /// Makes an operand of device memory that `key` covers.
    pub fn acquire_device(&mut self, span: Span, key: &DeviceKey) -> Operand {
        self.regions[key.id as usize].users += 1;
        Operand { span, region: Some(key.id as usize) }
    }

    /// How this process's own reads name the last byte of a part of such an operand.
    pub fn last_byte(&self, operand: Operand, part: Span, rail: usize) -> Remote {
        let id = operand.region.expect("device memory is registered");
        let Registration { base, len, key, .. } = self.registration(id, part);
        Remote { address: base + len - 1, key: self.keys().unpack(key, rail) }
    }

    /// Undoes either way of registering a window.
    pub fn deregister(&mut self, registration: Registration) {
        let id = registration.id as usize;
        if registration.base & ON_DEVICE != 0 {
            return self.leave(id);
        }
        let pages = self.pages(registration.base as usize, registration.len as usize);
        let region = &mut self.regions[id];
        if region.addresses.len() == pages.len() {
            region.spanning_users -= 1;
            if region.spanning_users == 0 {
                self.shareable.remove(&(region.addresses.start, region.addresses.end));
            }
        }
        self.leave(id);
    }

    /// Makes an operand of memory, registering it if the provider needs that.
    ///
    /// # Safety
    /// It must allow `access` until [`release`](Self::release).
    pub unsafe fn acquire(
        &mut self,
        rails: &[Rail],
        span: Span,
        access: Access,
    ) -> Result<Operand, BtlError> {
        if !self.modes.local {
            return Ok(Operand { span, region: None });
        }
        // SAFETY: the caller vouches for the memory.
        let id = unsafe { self.new_region(rails, span, access) }?;
        Ok(Operand { span, region: Some(id) })
    }

    /// As [`acquire`](Self::acquire), for the program's memory, which a window or the cache may cover.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn acquire_origin(
        &mut self,
        rails: &[Rail],
        span: Span,
        access: Access,
    ) -> Result<Operand, BtlError> {
        if self.modes.local {
            let pages = self.pages(span.start().addr(), span.len());
            let whole = Span::new(span.start().with_addr(pages.start), pages.len());
            if let region @ Some(_) = self.share(&pages).or_else(|| self.cached(rails, whole)) {
                return Ok(Operand { span, region });
            }
        }
        // SAFETY: the caller vouches for the memory.
        unsafe { self.acquire(rails, span, access) }
    }

    /// Uses the cache's region for these pages, or a new one that it then keeps.
    fn cached(&mut self, rails: &[Rail], pages: Span) -> Option<usize> {
        self.releases.as_ref()?;
        self.forget_released();
        let addresses = pages.start().addr()..pages.start().addr() + pages.len();
        let id = self.cache.find(&addresses).or_else(|| {
            // SAFETY: no peer may name the pages, and each local operation vouches for its own bytes.
            let id = unsafe { self.new_region(rails, pages, Access::Origin) }.ok()?;
            self.cache.insert(addresses, id).into_iter().for_each(|id| self.leave(id));
            Some(id)
        })?;
        self.regions[id].users += 1;
        Some(id)
    }

    /// Lets go of the cached regions whose pages the process has given up.
    pub fn forget_released(&mut self) {
        while let Some(addresses) = self.releases.as_mut().and_then(Releases::next_range) {
            self.forget(addresses);
        }
    }

    /// Returns whether the cache had any region at these addresses.
    fn forget(&mut self, addresses: Range<usize>) -> bool {
        let evicted = self.cache.invalidate(addresses);
        evicted.iter().for_each(|&id| self.leave(id));
        !evicted.is_empty()
    }

    /// Undoes any way of acquiring.
    pub fn release(&mut self, operand: Operand) {
        operand.region.into_iter().for_each(|id| self.leave(id));
    }

    /// An operand as one rail knows it.
    pub fn on_rail(&self, operand: Operand, rail: usize) -> Local {
        let descriptor = (operand.region)
            .map_or(Descriptor::UNREGISTERED, |id| self.regions[id].rails[rail].descriptor());
        Local { span: operand.span, descriptor }
    }

    fn pages(&self, start: usize, len: usize) -> Range<usize> {
        start - start % self.page..(start + len).next_multiple_of(self.page)
    }

    /// Reuses the registration that starts nearest below the pages, if it covers them.
    fn share(&mut self, pages: &Range<usize>) -> Option<usize> {
        let (&(_, end), &id) = self.shareable.range(..=(pages.start, usize::MAX)).next_back()?;
        (end >= pages.end).then(|| self.regions[id].users += 1).map(|()| id)
    }

    /// # Safety
    /// As for [`Rail::register`].
    unsafe fn new_region(
        &mut self,
        rails: &[Rail],
        span: Span,
        access: Access,
    ) -> Result<usize, BtlError> {
        let (keys, provider_keys) = (self.keys(), self.modes.provider_keys);
        let attempt = || -> Result<SmallVec<_>, BtlError> {
            let key = if provider_keys { 0 } else { keys.random()? };
            // SAFETY: the caller vouches for the memory.
            rails.iter().map(|rail| unsafe { rail.register(span, access, key) }).collect()
        };
        // A short random key may be taken, and the cache may hold what the device lacks.
        let mut retry = |cause| {
            let has_made_room = matches!(cause, BtlError::Failed(_)) && self.forget(0..usize::MAX);
            if has_made_room || !provider_keys { attempt() } else { Err(cause) }
        };
        let rails = attempt().or_else(&mut retry).or_else(retry).map_err(|cause| match cause {
            BtlError::Unsupported(_) => cause,
            _ => BtlError::Unregistered(format!(
                "cannot register {} bytes (is `ulimit -l` low?): {cause}",
                span.len()
            )),
        })?;
        self.add(rails, span, access)
    }

    /// # Safety
    /// As for [`Rail::register`].
    unsafe fn new_device_region(
        &mut self,
        rails: &[Rail],
        pages: DevicePages,
        dma_buf: Option<BorrowedFd<'_>>,
        access: Access,
    ) -> Result<usize, BtlError> {
        let key = if self.modes.provider_keys { 0 } else { self.keys().random()? };
        // SAFETY: the caller vouches for the memory.
        let register = |rail: &Rail| unsafe { rail.register_device(pages, dma_buf, access, key) };
        self.add(rails.iter().map(register).collect::<Result<_, _>>()?, pages.span, access)
    }

    fn add(
        &mut self,
        rails: SmallVec<[MemoryRegion; 1]>,
        span: Span,
        access: Access,
    ) -> Result<usize, BtlError> {
        let key = match access {
            Access::Window | Access::DeviceOrigin => {
                self.keys().pack(rails.iter().map(MemoryRegion::key))?
            }
            _ => Key::default(),
        };
        let addresses = span.start().addr()..span.start().addr() + span.len();
        Ok(self.regions.insert(Region { rails, addresses, key, users: 1, spanning_users: 0 }))
    }

    fn leave(&mut self, id: usize) {
        self.regions[id].users -= 1;
        if self.regions[id].users == 0 {
            self.regions.remove(id);
        }
    }
}
