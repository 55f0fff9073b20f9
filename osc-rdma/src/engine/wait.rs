//! The only two loops in which the engine waits.
//!
//! Both spin, drive the runtime's progress every few turns, give the core away once the wait is no
//! longer short, and speak up when it has become too long.

use std::{
    fmt,
    sync::atomic::Ordering::Relaxed,
    thread,
    time::{Duration, Instant},
};

use super::{Engine, bump};
use crate::{
    Error, Result,
    exchange::{Exchange, Lanes, SiteId},
};

/// A reply from this host usually comes within this many turns, and so before the runtime is called.
const TURNS_PER_BREAK: u32 = 32;

/// After this long, whoever we wait for may need our core.
const YIELD_AFTER: Duration = Duration::from_micros(200);

/// What a wait is for, with the rank that has to act.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cause {
    Room(usize),
    Completion(usize),
    Lock(usize),
    Barrier(usize),
    Post(usize),
    Complete,
    Notification(usize),
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const OR_ADMIT: &str = "or to grant their lock or call Win_post";
        match self {
            Self::Room(rank) => write!(f, "rank {rank} to accept more operations, {OR_ADMIT}"),
            Self::Completion(rank) => write!(f, "rank {rank} to complete operations, {OR_ADMIT}"),
            Self::Lock(rank) => write!(f, "the lock on rank {rank}"),
            Self::Barrier(rank) => {
                write!(f, "rank {rank}, or a rank that it waits for, to call Win_fence or Win_free")
            }
            Self::Post(rank) => write!(f, "rank {rank} to call Win_post"),
            Self::Complete => write!(f, "the origins of an exposure epoch to call Win_complete"),
            Self::Notification(counter) => write!(f, "notifications on counter {counter}"),
        }
    }
}

/// One wait of one window.
#[derive(Clone, Copy)]
pub(crate) struct Wait {
    pub(crate) site: SiteId,
    pub(crate) cause: Cause,
    /// The lanes on which its end may come. They are polled on every turn, the others in the breaks.
    pub(crate) lanes: Lanes,
}

impl Engine {
    /// Waits until `attempt` yields a value. The first attempt comes before any polling.
    #[inline(always)]
    pub(crate) fn wait_for<T>(
        &self,
        wait: Wait,
        mut attempt: impl FnMut(&mut Exchange) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut waiter = Waiter::new(self, wait);
        let mut lanes = Lanes::default();
        loop {
            let outcome = self.with(|exchange| {
                exchange.step(lanes);
                exchange.check(wait.site)?;
                let outcome = attempt(exchange)?;
                if outcome.is_none() {
                    exchange.network.push_all();
                }
                Ok::<_, Error>(outcome)
            })?;
            if let Some(value) = outcome {
                return Ok(value);
            }
            lanes = wait.lanes;
            waiter.turn()?;
        }
    }

    /// Waits until `is_over`, which looks at a control block and needs no lock.
    #[inline(always)]
    pub(crate) fn spin_until(&self, wait: Wait, mut is_over: impl FnMut() -> bool) -> Result<()> {
        let mut waiter = Waiter::new(self, wait);
        while !is_over() {
            self.poll(wait.lanes);
            waiter.turn()?;
        }
        Ok(())
    }

    /// One turn of a wait for a signal, which may come on `lanes`.
    #[inline(always)]
    pub(crate) fn poll(&self, lanes: Lanes) {
        if lanes.is_empty() {
            self.progress();
        } else {
            self.with(|exchange| {
                exchange.network.push_all();
                exchange.step(lanes);
            });
        }
    }

    /// Gives everything else in the process, and the core's other tenants, a turn.
    #[inline(never)]
    pub(crate) fn take_break(&self) {
        self.progress();
        self.runtime.progress();
    }
}

struct Waiter<'a> {
    engine: &'a Engine,
    wait: Wait,
    turns: u32,
    /// The time of the first break: a short wait never reads the clock.
    since: Option<Instant>,
    has_warned: bool,
}

impl<'a> Waiter<'a> {
    #[inline(always)]
    fn new(engine: &'a Engine, wait: Wait) -> Self {
        Self { engine, wait, turns: 0, since: None, has_warned: false }
    }

    #[inline(always)]
    fn turn(&mut self) -> Result<()> {
        bump(&self.engine.polls);
        self.turns = self.turns.wrapping_add(1);
        if self.turns.is_multiple_of(TURNS_PER_BREAK) { self.pause() } else { Ok(()) }
    }

    #[cold]
    fn pause(&mut self) -> Result<()> {
        let Self { engine, wait: Wait { site, cause, .. }, .. } = *self;
        engine.take_break();
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited < YIELD_AFTER {
            return Ok(());
        }
        thread::yield_now();
        if waited >= engine.config.stall_after && !self.has_warned {
            self.has_warned = true;
            if engine.config.stall_is_error {
                let error = Error::Stalled { what: cause.to_string(), waited };
                engine.with(|exchange| exchange.fail_site(site, &error));
            } else {
                engine
                    .runtime
                    .warn(&format!("still waiting, after {} s, for {cause}", waited.as_secs()));
            }
        }
        engine.with(|exchange| exchange.check(site))
    }
}

impl Drop for Waiter<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(since) = self.since {
            self.engine.waited_nanos.fetch_add(since.elapsed().as_nanos() as u64, Relaxed);
        }
    }
}
