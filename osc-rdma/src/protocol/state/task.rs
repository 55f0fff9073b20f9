//! An operation that has been started, and the queue in which it waits if it cannot finish at once.
//!
//! Operations leave a queue in order, and no new one overtakes it.

use std::{any::Any, collections::VecDeque};

use crate::{
    btl::RemoteSlice, completion::RequestId, memory::device::OnDevice, operation::OwnedChecked,
    protocol::select::Protocol,
};

/// How far an operation has got.
pub(crate) struct Task {
    pub(crate) protocol: Protocol,
    pub(crate) on_device: OnDevice,
    /// The bytes that have been sent or posted.
    pub(crate) done: usize,
    /// Whatever else the protocol has to remember. It does not move.
    pub(crate) state: Option<Box<dyn Any + Send>>,
}

impl Task {
    #[inline]
    pub(crate) fn new(protocol: Protocol) -> Self {
        Self { protocol, on_device: OnDevice::NONE, done: 0, state: None }
    }

    pub(crate) fn state<T: Any + Send>(&mut self, first: impl FnOnce() -> T) -> &mut T {
        let state = self.state.get_or_insert_with(|| Box::new(first()));
        state.downcast_mut().expect("a protocol has one type of state")
    }
}

pub(crate) struct Queued {
    pub(crate) operation: OwnedChecked,
    pub(crate) task: Task,
    /// The requests that cover it and nothing queued behind it.
    pub(crate) requests: Vec<RequestId>,
}

/// How the target bytes of an operation can be reached.
pub(crate) enum Resolved {
    /// By loads and stores, with the window's offset zero at this address.
    Mapped(*mut u8),
    /// By RDMA on these bytes, from the lowest to the highest.
    Key(RemoteSlice),
    /// The owner has been asked for a key.
    Pending,
    /// Only by messages.
    Nothing,
}

impl From<Option<RemoteSlice>> for Resolved {
    fn from(key: Option<RemoteSlice>) -> Self {
        key.map_or(Self::Nothing, Self::Key)
    }
}

/// What a protocol has made of a task, having gone on as far as it can without waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    /// It needs no more calls.
    Done,
    Waits,
    /// Another protocol has to carry the bytes that are not done.
    Declined,
}

impl Progress {
    #[inline]
    pub(crate) fn done_if(is_done: bool) -> Self {
        if is_done { Self::Done } else { Self::Waits }
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    pub(crate) waiting: VecDeque<Queued>,
    /// How many operations have left it, and the protocol that finished the last.
    pub(crate) dequeued: u64,
    pub(crate) last_protocol: Option<Protocol>,
}

impl Queue {
    /// How many operations will have left it once all that wait have.
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.dequeued + self.waiting.len() as u64
    }
}
