//! Keeps a peer polling while bulk data moves, on providers that have no wait object.
//!
//! Such a provider moves a few packets with each poll, and gives the target no event for them. A progress
//! thread that sleeps between polls would slow a long operation tenfold or more. So the origin sends a
//! notice before its first long operation on a peer and after its last, and neither end sleeps in between.
//!
//! A notice is a message of one byte. Every other message gets one byte of padding, and so is longer.
//! That holds on all providers, since whether one has a wait object depends on each host's libfabric.

use std::time::{Duration, Instant};

use osc_rdma::btl::{BtlError, PeerId};
use rustc_hash::FxHashMap;

use crate::{
    fabric::{Local, Rail, Request},
    pool::Pool,
    registry::Registry,
};

/// From this size on, an operation may take several polls at its target.
const LONG: usize = 16 << 10;

/// What each message has beyond the engine's bytes.
pub const PADDING: usize = 1;

/// How long to poll on without a sign of life. It bounds the harm of a peer that has stopped.
const PATIENCE: Duration = Duration::from_secs(1);

/// How long to poll on when all has ended, since the next operation often follows.
const LINGER: Duration = Duration::from_micros(100);

const BEGIN: u8 = 0;
const CONTINUE: u8 = 1;
const END: u8 = 2;

/// The long operations that this process and its peers have under way. It must outlive the endpoints.
pub struct Bulk {
    /// For each peer that we have any on: their number, and when it was last told.
    outgoing: FxHashMap<PeerId, (usize, Instant)>,
    /// How many peers have some on us. It is negative while an end has overtaken its beginning.
    incoming: isize,
    last_sign: Instant,
    /// Whether writes and reads need polls too, and not only messages.
    covers_rdma: bool,
    notices: [Local; 3],
    _pool: Pool,
}

impl Bulk {
    /// With nothing under way.
    pub fn new(
        registry: &mut Registry,
        rails: &[Rail],
        covers_rdma: bool,
    ) -> Result<Self, BtlError> {
        let mut pool = Pool::new(LONG, registry, rails)?;
        let buffer = pool.take(registry, rails)?;
        let notices = [BEGIN, CONTINUE, END].map(|notice| {
            let byte = buffer.part(notice.into(), 1);
            // SAFETY: the buffer is ours alone.
            unsafe { byte.span.start().write(notice) };
            registry.on_rail(byte, 0)
        });
        let (outgoing, last_sign) = (FxHashMap::default(), Instant::now());
        Ok(Self { outgoing, incoming: 0, last_sign, covers_rdma, notices, _pool: pool })
    }

    /// Whether an operation on `len` bytes is a long one.
    pub fn is_long(&self, request: Request, len: usize) -> bool {
        len >= LONG && (self.covers_rdma || matches!(request, Request::Send))
    }

    /// Counts a long operation that is about to start. Returns the notice to send before it, if any.
    pub fn begin(&mut self, peer: PeerId) -> Option<Local> {
        self.last_sign = Instant::now();
        let (count, told) = self.outgoing.entry(peer).or_insert((0, self.last_sign));
        *count += 1;
        let notice = match *count {
            1 => BEGIN,
            _ if self.last_sign - *told > PATIENCE / 4 => CONTINUE,
            _ => return None,
        };
        *told = self.last_sign;
        Some(self.notices[usize::from(notice)])
    }

    /// Undoes [`begin`](Self::begin). Returns the notice to send, if any.
    pub fn end(&mut self, peer: PeerId) -> Option<Local> {
        self.last_sign = Instant::now();
        let (count, _) = self.outgoing.get_mut(&peer)?;
        *count -= 1;
        (*count == 0).then(|| self.outgoing.remove(&peer)).map(|_| self.notices[usize::from(END)])
    }

    /// Takes in a peer's notice.
    pub fn handle_notice(&mut self, notice: u8) {
        self.last_sign = Instant::now();
        match notice {
            BEGIN => self.incoming += 1,
            END => self.incoming -= 1,
            _ => {}
        }
    }

    /// Whether the progress thread should poll again at once.
    pub fn needs_polling(&self) -> bool {
        let silence = self.last_sign.elapsed();
        let is_under_way = self.incoming > 0 || !self.outgoing.is_empty();
        silence < if is_under_way { PATIENCE } else { LINGER }
    }
}
