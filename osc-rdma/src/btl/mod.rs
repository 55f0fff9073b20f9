//! The byte transfer layer (BTL): what the engine asks of a transport.
//!
//! A BTL moves bytes and knows nothing of windows, epochs or datatypes. It belongs to one worker, is
//! called under that worker's lock from any thread, never blocks, and never calls back: whatever happens
//! comes out of [`Btl::poll`]. It promises no order, among messages or among transfers. A transfer is an
//! RDMA write, an RDMA read or a NIC atomic.

mod device;
mod region;
mod terms;

use std::{sync::Arc, thread, time::Duration};

pub use device::{DeviceKey, DevicePages, DeviceRdma};
pub use region::{Key, Registration, RemoteRegion, RemoteSlice};
pub use terms::{BtlError, PeerId, Posted, Token};

use crate::{
    reduce::{Element, Op},
    span::Span,
};

/// The processes that a BTL can talk to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Those of this host. Peers served by such a BTL also map each other's memory where they can.
    Host,
    /// All of them.
    Anywhere,
}

/// A BTL that is not open yet. The engine opens one only when a window needs it.
pub trait Driver: Send {
    /// The name that users know it by.
    fn name(&self) -> &'static str;

    /// The processes that it will be able to talk to.
    fn reach(&self) -> Reach;

    /// The ways in which it could open. The ranks take the best one that all of them list.
    fn offers(&mut self) -> Offers;

    /// Opens with one of the [`Offers::usable`]. Each call gives a BTL with its own address and queues.
    fn open(&mut self, choice: &str) -> Result<Box<dyn Btl>, BtlError>;
}

/// The answer to [`Driver::offers`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offers {
    /// Best first. Two processes that open with the same name can talk to each other.
    pub usable: Vec<String>,
    /// What else was tried, each with why it was refused.
    pub refused: Vec<String>,
}

/// What a BTL can do, and the sizes that suit it. They hold for all its peers and never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// The longest message: at least [`Capabilities::MIN_MESSAGE`]. Bulk data is cut to fit it.
    pub max_message: usize,
    /// How many bytes of messages to keep under way to one peer, and as many of its replies.
    pub max_in_flight: usize,
    /// The size from which [`Btl::write`] and [`Btl::read`] beat messages; `usize::MAX` for never.
    pub rdma_threshold: usize,
    /// A lower one for reads from another host. A write holds its buffer for a round trip there, where a message does
    /// not, but a get waits for one either way.
    pub read_threshold: usize,
    /// Data of more than a few such steps is cut into them, so that messages get a turn.
    pub rdma_step: usize,
}

impl Capabilities {
    /// The least `max_message` that the engine works with.
    pub const MIN_MESSAGE: usize = 256;
}

/// The sizes of a BTL whose NIC writes and reads without the target's CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offload {
    /// Up to this size, [`Btl::write`] has copied its source when it returns, and is refused only if the
    /// transport has failed. It is at least one.
    pub max_buffered: usize,
    /// The most bytes in one [`Btl::write_vector`] or [`Btl::read_vector`].
    pub max_vector: usize,
}

/// What a fabric atomic does to each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicKind {
    /// Applies the operation.
    Update(Op),
    /// Applies the operation and returns the old value.
    Fetch(Op),
    /// Replaces a value that equals another, and returns the old value.
    CompareSwap,
}

/// An atomic operation on consecutive elements, carried out by the fabric.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<'a> {
    /// What to do.
    pub kind: AtomicKind,
    /// What `target` holds.
    pub element: Element,
    /// The elements to work on.
    pub target: RemoteSlice,
    /// As long as `target`, or empty for [`Op::NoOp`]. Copied before the call returns.
    pub operand: &'a [u8],
    /// The value to compare with, or empty. Copied before the call returns.
    pub compare: &'a [u8],
    /// Where the old values go, or empty for [`AtomicKind::Update`].
    pub result: Span,
}

/// Something that happened in a BTL.
#[derive(Debug)]
pub enum Event {
    /// A message came. Its bytes stay as they are until the next [`Btl::poll`] or [`Btl::arm`].
    Message(Span),
    /// A transfer is over: a write or an atomic is visible at its target, and fetched bytes are here.
    Transferred(Token, Result<(), BtlError>),
    /// Messages to or from a peer, or any peer if none is named, may have been lost.
    Failed(Option<PeerId>, BtlError),
}

/// An open transport.
///
/// # Safety
/// The span of an [`Event::Message`] must be readable and unchanged for as long as that event says. A
/// transfer must touch no local memory but its own operands, and none after its event or `Drop`.
pub unsafe trait Btl: Send {
    /// The sizes that it works with.
    fn capabilities(&self) -> Capabilities;

    /// What a peer passes to [`add_peer`](Self::add_peer) to reach this process.
    fn address(&self) -> &[u8];

    /// Learns of a process, once, and checks what it cheaply can. It connects on first use.
    ///
    /// No message comes from a process before this call, and none is sent to it before its own.
    fn add_peer(&mut self, address: &[u8]) -> Result<PeerId, BtlError>;

    /// Opens non-empty memory to the transfers of peers.
    ///
    /// # Safety
    /// `memory` must stay readable and writable until it is deregistered, or the BTL is dropped.
    unsafe fn register(&mut self, memory: Span) -> Result<Registration, BtlError>;

    /// Closes memory to peers again.
    fn deregister(&mut self, registration: Registration);

    /// Lends the buffer for a message of exactly `0 < len <= max_message` bytes, or `None` while there
    /// is no room. Room comes back if both ends poll. The next call is [`send`](Self::send).
    fn reserve(&mut self, to: PeerId, len: usize) -> Result<Option<&mut [u8]>, BtlError>;

    /// Sends the message just reserved. It arrives once, or an [`Event::Failed`] says otherwise.
    fn send(&mut self, to: PeerId) -> Result<(), BtlError>;

    /// Whether it has [`send_with`](Self::send_with), and that beats a copy for long data.
    fn gathers(&self) -> bool {
        false
    }

    /// As [`send`](Self::send), for a message that goes on with `tail`, within `max_message` in all. That is a
    /// transfer, whose event comes once `tail` has been read.
    ///
    /// # Safety
    /// `tail` must stay readable until the transfer is over.
    unsafe fn send_with(
        &mut self,
        _to: PeerId,
        _tail: Span,
        _token: Token,
    ) -> Result<(), BtlError> {
        Err(BtlError::Unsupported("this transport copies all messages".into()))
    }

    /// Starts to copy `from` to `to`, of equal and any length. After an error nothing is under way, and
    /// the engine sends the bytes as messages instead.
    ///
    /// # Safety
    /// `from` must stay readable until the transfer is over.
    unsafe fn write(
        &mut self,
        from: Span,
        to: RemoteSlice,
        token: Token,
    ) -> Result<Posted, BtlError>;

    /// As [`write`](Self::write), in the other direction.
    ///
    /// # Safety
    /// `to` must stay writable until the transfer is over.
    unsafe fn read(
        &mut self,
        from: RemoteSlice,
        to: Span,
        token: Token,
    ) -> Result<Posted, BtlError>;

    /// Whether its writes and reads need no CPU at the target. Only then has it the vector forms.
    fn offload(&self) -> Option<Offload> {
        None
    }

    /// As [`write`](Self::write), from some spans to some ranges of one peer. Both lists have the same
    /// number of bytes, within [`Offload::max_vector`]. The spans are copied before the call returns.
    ///
    /// # Safety
    /// They must be readable.
    unsafe fn write_vector(
        &mut self,
        _from: &[Span],
        _to: &[RemoteSlice],
        _token: Token,
    ) -> Result<Posted, BtlError> {
        Err(BtlError::Unsupported("this transport has no vector writes".into()))
    }

    /// As [`write_vector`](Self::write_vector), in the other direction.
    ///
    /// # Safety
    /// The spans must stay writable until the transfer is over.
    unsafe fn read_vector(
        &mut self,
        _from: &[RemoteSlice],
        _to: &[Span],
        _token: Token,
    ) -> Result<Posted, BtlError> {
        Err(BtlError::Unsupported("this transport has no vector reads".into()))
    }

    /// Its way to device memory. The error is [`BtlError::Unregistered`] if the user could expect one.
    fn device_rdma(&mut self) -> Result<&mut dyn DeviceRdma, BtlError> {
        Err(BtlError::Unsupported("this transport has no NIC".into()))
    }

    /// How many elements one [`atomic`](Self::atomic) of this kind may cover: zero if it has none.
    fn atomic_limit(&self, _kind: AtomicKind, _element: Element) -> usize {
        0
    }

    /// Whether atomics to one peer take effect in the order in which they were started.
    fn orders_atomics(&self) -> bool {
        false
    }

    /// Starts an atomic operation within [`atomic_limit`](Self::atomic_limit).
    ///
    /// # Safety
    /// `atomic.result` must stay writable until the transfer is over.
    unsafe fn atomic(&mut self, _atomic: Atomic<'_>, _token: Token) -> Result<Posted, BtlError> {
        Err(BtlError::Unsupported("this transport has no atomics".into()))
    }

    /// Makes progress, and returns the next event if there is one.
    fn poll(&mut self) -> Option<Event>;

    /// Whether all that it accepted is on its way and needs no more polling at this end.
    fn is_drained(&self) -> bool;

    /// How often it had to put an operation off for want of resources.
    fn retries(&self) -> u64;

    /// Wakes the progress thread of a peer that seems not to poll. See [`Wakeup::Doorbell`].
    fn ring_doorbell(&mut self, _peer: PeerId) {}

    /// Asked before each plain copy: whether a peer has lately had to be woken by its doorbell, or has not polled since.
    fn is_away(&mut self, _peer: PeerId) -> bool {
        false
    }

    /// Whether a peer's application polls just now, which may take microseconds to find out.
    fn is_polling(&mut self, _peer: PeerId) -> bool {
        false
    }

    /// Prepares for [`WaitObject::sleep`].
    fn arm(&mut self) -> Armed;

    /// The part of the BTL that is used without the worker's lock.
    fn wait_object(&self) -> Arc<dyn WaitObject>;
}

/// The answer to [`Btl::arm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Armed {
    /// There is something to poll first, or bulk data that moves only while this end polls.
    No,
    /// There is work that no wake-up will announce, so the sleep has to be short.
    Briefly,
    /// The thread may sleep until it is woken.
    Yes,
}

/// What ends a [`WaitObject::sleep`] early, beside [`WaitObject::wake`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wakeup {
    /// A peer's [`Btl::ring_doorbell`]. Traffic alone wakes nobody, and so costs no system call.
    Doorbell,
    /// Any traffic. A sleeper then slows a thread that polls, so the engine keeps them apart.
    Traffic,
    /// Nothing: the transport has to be polled.
    Never,
}

/// Lets threads look at, and wait for, a BTL without locking it. It may outlive the BTL.
pub trait WaitObject: Send + Sync {
    /// What ends a sleep early.
    fn wakeup(&self) -> Wakeup;

    /// False if [`Btl::poll`] would find nothing. It takes a few loads; when in doubt, it says true.
    /// Only the application's threads call it.
    fn may_have_events(&self) -> bool;

    /// Sleeps until `timeout`, or the first wake-up since the last [`Btl::arm`]. It may return early.
    fn sleep(&self, timeout: Duration);

    /// Sleeps, deaf to traffic, for up to `timeout`, or for longer while another thread takes events
    /// from the BTL. A wake-up or an unpark ends it early, and the engine gives both.
    fn back_off(&self, timeout: Duration) {
        thread::park_timeout(timeout);
    }

    /// Ends the current sleep, or else the next one.
    fn wake(&self);
}
