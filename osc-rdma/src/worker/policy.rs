//! The progress policy: when to poll, yield, ring a doorbell and sleep. Every timing constant is here.
//!
//! It only decides. What was seen, the time included, comes in as arguments.

use std::time::Duration;

use crate::btl::{Armed, Wakeup};

/// The policy of one process.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    /// The idle calls of progress after which most calls poll nothing.
    alert_polls: u32,
}

/// What a progress thread has seen since it last decided.
#[derive(Clone, Copy)]
pub(super) struct Observation {
    pub(super) wakeup: Wakeup,
    /// Whether it comes from a sleep on the wait object.
    pub(super) was_asleep: bool,
    pub(super) has_events: bool,
    pub(super) awaits_device: bool,
    pub(super) since_last_event: Duration,
    /// Whether the application has made progress, and whether it has used this interface.
    pub(super) application_polls: bool,
    pub(super) application_communicates: bool,
}

/// What a progress thread does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    Poll,
    /// Sleeps on a timer, deaf to traffic.
    BackOff(Duration),
    /// Sleeps on the wait object.
    Sleep(Duration),
}

impl Policy {
    /// With more peers in use than this, each has to cost little: an idle one gives back the room of its queues,
    /// and holds one datatype.
    pub(crate) const FEW_PEERS: usize = 32;
    /// The most events to take from an interface at a time, so that a flood cannot hold a caller.
    pub(super) const EVENTS_PER_POLL: usize = 64;
    /// A reply from this host usually comes within so many turns of a wait. After them, the wait drives
    /// the other workers and the runtime.
    pub(super) const TURNS_PER_BREAK: u32 = 32;
    /// A program that polls a mapped window never waits, so one in so many of its flushes drives them.
    pub(crate) const CALLS_PER_BREAK: u32 = 256;
    /// After this long, the process that a wait depends on may need this core.
    pub(super) const YIELD_AFTER: Duration = Duration::from_micros(200);
    /// A peer that polls answers well within this time. The doorbell of a silent one is rung.
    pub(super) const DOORBELL_INTERVAL: Duration = Duration::from_micros(15);
    /// How long a lock call first stands back for one that waits ahead of it and does not get on.
    pub(crate) const LOCK_PATIENCE: Duration = Duration::from_millis(1);
    /// How long a shutdown tries to get the last messages out.
    pub(super) const DRAIN_LIMIT: Duration = Duration::from_secs(1);

    /// The longest that a message waits for a target that has just stopped polling.
    const BACK_OFF: Duration = Duration::from_micros(650);
    /// The longest that a locally complete operation stays at an origin that computes.
    const SEND_DELAY: Duration = Duration::from_micros(200);
    /// Bounds the harm of a provider that misses a wake-up.
    const LONG_SLEEP: Duration = Duration::from_millis(250);
    /// How long a progress thread polls for more events, since another doorbell would take as long.
    const LINGER: Duration = Duration::from_micros(30);
    /// How long it polls for a device, which may first have to finish another process's time slice.
    const DEVICE_LINGER: Duration = Duration::from_millis(3);
    const ALERT_POLLS: u32 = 1 << 12;
    /// Beyond the alert polls, one idle call in so many polls. The rest leave the time to other messages.
    const IDLE_PERIOD: u32 = 16;
    /// One idle call in so many polls an interface on which the progress thread is waiting for traffic.
    const WATCHED_PERIOD: u32 = 1024;

    /// Without a progress thread nobody stands in for a program that seldom calls MPI, so every call polls.
    pub(crate) fn new(has_progress_thread: bool) -> Self {
        Self { alert_polls: if has_progress_thread { Self::ALERT_POLLS } else { u32::MAX } }
    }

    /// Whether the `idle_polls`-th call of progress without an event should look at any interface.
    #[inline]
    pub(super) fn polls_when_idle(self, idle_polls: u32) -> bool {
        idle_polls <= self.alert_polls || idle_polls.is_multiple_of(Self::IDLE_PERIOD)
    }

    /// Whether that call should poll an interface whose traffic would wake the progress thread.
    #[inline]
    pub(super) fn polls_watched(idle_polls: u32) -> bool {
        idle_polls.is_multiple_of(Self::WATCHED_PERIOD)
    }

    /// The step after a poll, or `None` to arm the wait object first.
    ///
    /// A thread asleep on a socket is woken by every packet, which would slow an application that polls.
    /// So while the application carries the traffic, the progress thread backs off.
    pub(super) fn after_poll(seen: Observation) -> Option<Next> {
        let is_in_the_way = seen.application_communicates
            || seen.application_polls && (seen.was_asleep || seen.has_events);
        let lingers = !seen.application_polls && seen.since_last_event < Self::LINGER;
        let polls_device = seen.awaits_device
            && !(seen.application_polls || seen.application_communicates)
            && seen.since_last_event < Self::DEVICE_LINGER;
        match seen.wakeup {
            _ if polls_device => Some(Next::Poll),
            Wakeup::Traffic => is_in_the_way.then_some(Self::back_off()),
            Wakeup::Doorbell | Wakeup::Never if lingers => Some(Next::Poll),
            Wakeup::Doorbell => None,
            Wakeup::Never => (seen.application_polls || seen.application_communicates)
                .then_some(Self::back_off()),
        }
    }

    /// The step after arming, where `has_work` is for work that no event will announce.
    pub(super) fn after_arming(seen: Observation, armed: Armed, has_work: bool) -> Next {
        match armed {
            Armed::No if seen.application_polls => Self::back_off(),
            Armed::No => Next::Poll,
            _ if seen.wakeup == Wakeup::Never => Self::back_off(),
            Armed::Briefly => Next::Sleep(Self::SEND_DELAY),
            Armed::Yes if has_work => Next::Sleep(Self::BACK_OFF),
            Armed::Yes => Next::Sleep(Self::LONG_SLEEP),
        }
    }

    /// The step when the application has the worker.
    pub(super) fn back_off() -> Next {
        Next::BackOff(Self::BACK_OFF)
    }

    /// The same step, ended in time for what the application has left unsent.
    pub(super) fn with_send_timer(next: Next) -> Next {
        match next {
            Next::Poll => Next::Poll,
            Next::BackOff(_) => Next::BackOff(Self::SEND_DELAY),
            Next::Sleep(_) => Next::Sleep(Self::SEND_DELAY),
        }
    }
}
