//! Makes the endpoints of the `shm` provider treat each other as if they were in different processes.
//!
//! The provider takes a short cut to an endpoint whose name it finds in its own process. In libfabric 2.6
//! that leaves out a step, and a reply then crashes. A real process has only one endpoint, but the
//! conformance suite has a rank on each thread. A slash before the name opens the same file the long way.

use std::sync::Arc;

use btl_ofi::OfiDriver;
use osc_rdma::{btl::*, memory::Span, reduce::Element};

/// A driver, or the transport that it opened.
pub struct Apart<T>(pub T);

impl Driver for Apart<OfiDriver> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn reach(&self) -> Reach {
        self.0.reach()
    }

    fn offers(&mut self) -> Offers {
        self.0.offers()
    }

    fn open(&mut self, choice: &str) -> Result<Box<dyn Btl>, BtlError> {
        Ok(Box::new(Apart(self.0.open(choice)?)))
    }
}

/// Passes calls on as they are.
macro_rules! forward {
    ($([$($qualifier:tt)*] $name:ident([$($receiver:tt)*] $this:ident $(, $argument:ident: $type:ty)*) -> $result:ty;)*) => {$(
        $($qualifier)* fn $name($($receiver)* $this $(, $argument: $type)*) -> $result {
            // SAFETY: the contracts are the same.
            $($qualifier)* { $this.0.$name($($argument),*) }
        }
    )*};
}

// SAFETY: it is the transport inside.
unsafe impl Btl for Apart<Box<dyn Btl>> {
    fn add_peer(&mut self, address: &[u8]) -> Result<PeerId, BtlError> {
        const PREFIX: &[u8] = b"fi_shm://";
        let mut address = address.to_vec();
        let name = address.windows(PREFIX.len()).position(|bytes| bytes == PREFIX);
        if let Some(name) = name.filter(|_| address != self.address()) {
            address[name - 1] += 1; // its length
            address.insert(name + PREFIX.len(), b'/');
        }
        self.0.add_peer(&address)
    }

    forward! {
        [] capabilities([&] self) -> Capabilities;
        [] address([&] self) -> &[u8];
        [unsafe] register([&mut] self, memory: Span) -> Result<Registration, BtlError>;
        [] deregister([&mut] self, registration: Registration) -> ();
        [] reserve([&mut] self, to: PeerId, len: usize) -> Result<Option<&mut [u8]>, BtlError>;
        [] send([&mut] self, to: PeerId) -> Result<(), BtlError>;
        [unsafe] write([&mut] self, from: Span, to: RemoteSlice, token: Token) -> Result<Posted, BtlError>;
        [unsafe] read([&mut] self, from: RemoteSlice, to: Span, token: Token) -> Result<Posted, BtlError>;
        [] atomic_limit([&] self, kind: AtomicKind, element: Element) -> usize;
        [] orders_atomics([&] self) -> bool;
        [unsafe] atomic([&mut] self, atomic: Atomic<'_>, token: Token) -> Result<Posted, BtlError>;
        [] poll([&mut] self) -> Option<Event>;
        [] is_drained([&] self) -> bool;
        [] retries([&] self) -> u64;
        [] arm([&mut] self) -> osc_rdma::btl::Armed;
        [] wait_object([&] self) -> Arc<dyn WaitObject>;
    }
}
