//! Registered memory, shared by page range.
//!
//! A region lives as long as it has a user. Only the provider's cache, which hears of freed memory, may
//! keep it for later. A region takes on new users only while one that spans all its pages remains. Once
//! those have left, some pages may be unmapped and mapped anew, and it would still lead to the old ones.

use std::{collections::BTreeMap, ops::Range};

use osc_rdma::{
    btl::{BtlError, Key, Registration},
    memory::Span,
};
use slab::Slab;
use smallvec::SmallVec;

use crate::{
    fabric::{Access, Descriptor, Local, MemoryRegion, Modes, Rail},
    keys::KeyLayout,
};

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
    modes: Modes,
    page: usize,
}

impl Registry {
    /// An empty registry for rails with these modes.
    pub fn new(modes: Modes) -> Self {
        // SAFETY: the call has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        Self { regions: Slab::new(), shareable: BTreeMap::new(), modes, page }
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
        let origin = if self.modes.virtual_addresses { 0 } else { region.addresses.start };
        let (base, len) = ((start - origin) as u64, memory.len() as u64);
        Ok(Registration { id: id as u64, base, len, key: region.key })
    }

    /// Undoes [`register`](Self::register).
    pub fn deregister(&mut self, registration: Registration) {
        let id = registration.id as usize;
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

    /// Makes an operand of memory, registering it if the provider needs that and no window has.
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
        let pages = self.pages(span.start().addr(), span.len());
        let shared = if access == Access::Buffers { None } else { self.share(&pages) };
        // SAFETY: the caller vouches for the memory.
        let id = shared.map_or_else(|| unsafe { self.new_region(rails, span, access) }, Ok)?;
        Ok(Operand { span, region: Some(id) })
    }

    /// Undoes [`acquire`](Self::acquire).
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
        let keys = self.keys();
        let attempt = || -> Result<SmallVec<_>, BtlError> {
            let key = if self.modes.provider_keys { 0 } else { keys.random()? };
            // SAFETY: the caller vouches for the memory.
            rails.iter().map(|rail| unsafe { rail.register(span, access, key) }).collect()
        };
        // A short random key may be taken.
        let retry = |cause| if self.modes.provider_keys { Err(cause) } else { attempt() };
        let rails = attempt().or_else(retry).or_else(retry).map_err(|cause| match cause {
            BtlError::Unsupported(_) => cause,
            _ => BtlError::Unregistered(format!(
                "cannot register {} bytes (is `ulimit -l` low?): {cause}",
                span.len()
            )),
        })?;
        let key = match access {
            Access::Window => keys.pack(rails.iter().map(MemoryRegion::key))?,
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
