//! Checks the protocol in every state that some ranks can reach, with the code that is shipped.
//!
//! Each rank may make any call at any time: lock either of two targets in either mode, hold both, or lock
//! all. Messages take any time, and any timer may expire or not. A step is one poll of a call or of a claim,
//! or one message; loom checks the steps of [`Lock`] against each other.
//!
//! Two things must hold. Calls that have returned never conflict. And a program deadlocks only on its own
//! locks: if no rank makes another call, every call that waits and that conflicts with no held lock can return,
//! or else another that waits can.

use std::{
    cell::RefCell,
    collections::VecDeque,
    hash::{BuildHasher, Hash, Hasher, RandomState},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use rustc_hash::FxHashMap;

use super::{
    Claim, Clock, Hold, Lock, LockMessage, LockMode, LockRequest, Ticket, WindowLock, Writer,
};

const RANKS: usize = 3;
/// The targets' locks, and then the window's.
const LOCKS: usize = 3;
const WINDOW: usize = LOCKS - 1;

/// A rank's part in a check.
#[derive(Clone, Copy)]
struct Role {
    /// Which locks it has mapped, one bit each.
    maps: u8,
    /// Whether it may keep the window's lock after its epoch.
    keeps: bool,
    /// The locks that it may take, each with its mode.
    calls: &'static [(usize, LockMode)],
}

/// All that a rank and the owner of one lock have to do with each other.
#[derive(Clone, Default)]
struct Link {
    ticket: Option<Ticket>,
    hold: Hold,
    claim: Claim,
    /// Whether the owner has yet to recall what it has granted.
    is_lent: bool,
    to_owner: VecDeque<LockMessage>,
    from_owner: VecDeque<LockMessage>,
}

#[derive(Clone, Default)]
struct Rank {
    /// The locks whose calls have returned. An exclusive one has an intent too.
    held: [Option<LockMode>; LOCKS],
    call: Option<(usize, LockMode, Writer)>,
    links: [Link; LOCKS],
}

/// The words of a [`Lock`] that matter.
#[derive(Clone, Copy, Default)]
struct Words([u32; 6 + RANKS]);

fn words(lock: &Lock) -> impl Iterator<Item = &AtomicU32> {
    let Lock { readers, writer, joined, left, phase, is_lent, intents, .. } = lock;
    let counts = intents[..RANKS].iter().map(|stripe| &stripe.count);
    [readers, writer, joined, left, phase, is_lent].into_iter().chain(counts)
}

#[derive(Clone, Default)]
struct State {
    locks: [Words; LOCKS],
    ranks: [Rank; RANKS],
}

/// A state while one step changes it.
struct Step<'a> {
    roles: &'a [Role; RANKS],
    locks: &'a [WindowLock; LOCKS],
    ranks: RefCell<[Rank; RANKS]>,
    clock: Clock,
}

/// As the origin's request, on the model's links.
struct Request<'a> {
    step: &'a Step<'a>,
    rank: usize,
    lock: usize,
    mode: LockMode,
    overtakes: bool,
}

impl Request<'_> {
    fn with<T>(&self, work: impl FnOnce(&mut Link, Option<&Lock>) -> T) -> T {
        let is_mapped = self.step.roles[self.rank].maps >> self.lock & 1 == 1;
        let link = &mut self.step.ranks.borrow_mut()[self.rank].links[self.lock];
        work(link, is_mapped.then_some(&self.step.locks[self.lock]))
    }
}

impl LockRequest for Request<'_> {
    fn ask(&mut self) {
        let Self { rank, mode, overtakes, .. } = *self;
        self.with(|link, lock| match lock {
            Some(lock)
                if lock.try_acquire(mode, rank) || overtakes && lock.try_overtake(mode, rank) => {}
            Some(lock) => link.ticket = Some(lock.join()),
            None => link.to_owner.extend(link.hold.join(mode)),
        })
    }

    fn is_granted(&mut self, clock: Clock) -> bool {
        self.with(|link, lock| {
            let Some(lock) = lock else { return link.hold.is_granted() };
            link.ticket.take_if(|ticket| lock.retry(ticket, self.mode, self.rank, clock));
            let is_needed = link.ticket.as_ref().is_some_and(|ticket| lock.needs_recall(ticket));
            // A second one that is under way would add only states.
            if is_needed && link.to_owner.is_empty() {
                link.to_owner.push_back(LockMessage::Wanted);
            }
            link.ticket.is_none()
        })
    }

    fn release(&mut self) {
        let may_keep = self.lock == WINDOW && self.step.roles[self.rank].keeps;
        self.with(|link, lock| match lock {
            Some(lock) => lock.release(self.mode, self.rank),
            None => link.to_owner.extend(link.hold.leave(may_keep)),
        })
    }

    fn is_wanted(&mut self) -> bool {
        self.with(|link, lock| lock.map_or(link.hold.is_recalled(), Lock::has_waiters))
    }
}

#[derive(Clone, Copy)]
enum Event {
    Call(usize, LockMode),
    Unlock(usize),
    Poll,
    /// These three are for one lock.
    Serve(usize),
    Retry(usize),
    Receive(usize),
}

impl Step<'_> {
    fn request(&self, rank: usize, lock: usize, mode: LockMode) -> Request<'_> {
        let is_nested = self.ranks.borrow()[rank].held.iter().any(Option::is_some);
        Request { step: self, rank, lock, mode, overtakes: is_nested && mode == LockMode::Intent }
    }

    fn take(&self, rank: usize, event: Event) {
        match event {
            Event::Call(lock, mode) => {
                self.ranks.borrow_mut()[rank].call = Some((lock, mode, Writer::default()));
                if mode == LockMode::Shared {
                    self.request(rank, lock, mode).ask();
                }
                self.take(rank, Event::Poll);
            }
            Event::Poll => {
                let (lock, mode, mut writer) = self.ranks.borrow_mut()[rank].call.take().unwrap();
                let mut request = self.request(rank, lock, mode);
                let mut intent = self.request(rank, WINDOW, LockMode::Intent);
                let has_returned = match mode {
                    LockMode::Shared => request.is_granted(self.clock),
                    _ => writer.poll(&mut intent, &mut request, self.clock),
                };
                let own = &mut self.ranks.borrow_mut()[rank];
                own.held[lock] = has_returned.then_some(mode);
                own.call = (!has_returned).then_some((lock, mode, writer));
            }
            Event::Unlock(lock) => {
                let mode = self.ranks.borrow_mut()[rank].held[lock].take().unwrap();
                self.request(rank, lock, mode).release();
                if mode == LockMode::Exclusive {
                    self.request(rank, WINDOW, LockMode::Intent).release();
                }
            }
            Event::Serve(lock) | Event::Retry(lock) => self.act_as_owner(rank, lock, event),
            Event::Receive(lock) => {
                let link = &mut self.ranks.borrow_mut()[rank].links[lock];
                let answer = match link.from_owner.pop_front().unwrap() {
                    LockMessage::Grant => link.hold.handle_grant(),
                    _ => link.hold.handle_recall(),
                };
                link.to_owner.extend(answer);
            }
        }
    }

    fn act_as_owner(&self, rank: usize, index: usize, event: Event) {
        let (lock, ranks): (&Lock, _) = (&self.locks[index], &mut self.ranks.borrow_mut());
        let link = &mut ranks[rank].links[index];
        let message = matches!(event, Event::Serve(_)).then(|| link.to_owner.pop_front().unwrap());
        let (is_granted, recalls) = match message {
            None => (link.claim.retry(lock, rank, self.clock), link.claim.needs_recall(lock)),
            Some(LockMessage::Request(mode)) => {
                assert!(matches!(link.claim, Claim::None));
                (link.claim.request(lock, mode, rank), false)
            }
            Some(LockMessage::Release) => {
                lock.release(link.claim.take_held().unwrap(), rank);
                (false, false)
            }
            Some(_) => (false, true),
        };
        if is_granted {
            link.from_owner.push_back(LockMessage::Grant);
            link.is_lent = index == WINDOW;
            if link.is_lent {
                lock.lend();
            }
        }
        for link in ranks.iter_mut().map(|rank| &mut rank.links[index]).filter(|_| recalls) {
            if std::mem::take(&mut link.is_lent) && matches!(link.claim, Claim::Holds(_)) {
                link.from_owner.push_back(LockMessage::Recall);
            }
        }
    }
}

impl State {
    /// What a rank can do, or the owners and the network for it.
    fn events(&self, rank: usize, role: &Role) -> Vec<Event> {
        let Rank { held, call, links } = &self.ranks[rank];
        let mut events = Vec::new();
        for (lock, link) in links.iter().enumerate() {
            events.extend((!link.to_owner.is_empty()).then_some(Event::Serve(lock)));
            events.extend(link.claim.is_waiting().then_some(Event::Retry(lock)));
            events.extend((!link.from_owner.is_empty()).then_some(Event::Receive(lock)));
            events.extend((call.is_none() && held[lock].is_some()).then_some(Event::Unlock(lock)));
        }
        events.extend(call.is_some().then_some(Event::Poll));
        let may_lock = |lock: usize| match lock {
            WINDOW => held.iter().all(Option::is_none),
            _ => held[lock].is_none() && held[WINDOW].is_none(),
        };
        let calls = role.calls.iter().filter(|&&(lock, _)| call.is_none() && may_lock(lock));
        events.extend(calls.map(|&(lock, mode)| Event::Call(lock, mode)));
        events
    }

    fn after(
        &self,
        roles: &[Role; RANKS],
        locks: &[WindowLock; LOCKS],
        (rank, event): (usize, Event),
        expires: bool,
    ) -> Self {
        for (lock, values) in locks.iter().zip(&self.locks) {
            words(lock).zip(values.0).for_each(|(word, value)| word.store(value, Relaxed));
        }
        let clock = Clock { now: Duration::ZERO, patience: Duration::from_secs((!expires).into()) };
        let step = Step { roles, locks, ranks: self.ranks.clone().into(), clock };
        step.take(rank, event);
        let mut next = Self { locks: self.locks, ranks: step.ranks.into_inner() };
        for (lock, values) in locks.iter().zip(&mut next.locks) {
            words(lock).zip(&mut values.0).for_each(|(word, value)| *value = word.load(Relaxed));
        }
        next
    }

    /// Whether a rank's lock would conflict with one that another holds.
    fn conflicts(&self, rank: usize, (lock, mode): (usize, LockMode)) -> bool {
        let others = self.ranks.iter().enumerate().filter(|&(other, _)| other != rank);
        others.flat_map(|(_, other)| other.held.into_iter().enumerate()).any(|(theirs, held)| {
            let overlap = theirs == lock || theirs == WINDOW || lock == WINDOW;
            overlap && held.is_some_and(|held| [held, mode].contains(&LockMode::Exclusive))
        })
    }

    fn waiting_calls(&self) -> impl Iterator<Item = (usize, (usize, LockMode))> {
        let call =
            |(rank, own): (usize, &Rank)| own.call.as_ref().map(|call| (rank, (call.0, call.1)));
        self.ranks.iter().enumerate().filter_map(call)
    }

    /// Equal for states that differ only in what no step depends on: the timers, the length of a phase, and
    /// how many have passed through a queue.
    fn fingerprint(&self, hashing: &RandomState) -> u64 {
        let hasher = &mut hashing.build_hasher();
        for (index, Words([readers, writer, joined, left, phase, is_lent, intents @ ..])) in
            self.locks.iter().enumerate()
        {
            (readers, writer, joined - left, phase % 2, is_lent, intents).hash(hasher);
            let place = |ticket: &Ticket| (ticket.number.saturating_sub(*left), ticket.was_blocked);
            for link in self.ranks.iter().map(|rank| &rank.links[index]) {
                let claim = match &link.claim {
                    Claim::None => None,
                    Claim::Waits(mode, ticket) => Some((mode, Some(place(ticket)))),
                    Claim::Holds(mode) => Some((mode, None)),
                };
                (link.ticket.as_ref().map(place), link.hold, claim, link.is_lent).hash(hasher);
                (&link.to_owner, &link.from_owner).hash(hasher);
            }
        }
        for Rank { held, call, .. } in &self.ranks {
            (held, call.as_ref().map(|(lock, mode, writer)| (lock, mode, writer.step)))
                .hash(hasher);
        }
        hasher.finish()
    }
}

/// Explores all states, and returns how many there are.
fn check(roles: [Role; RANKS]) -> usize {
    let (hashing, locks) = (RandomState::new(), Default::default());
    let mut numbers = FxHashMap::from_iter([(State::default().fingerprint(&hashing), 0)]);
    let mut unexplored = VecDeque::from([State::default()]);
    // By state: those from which a step that is no call leads to it, and whether some call should return.
    let (mut before, mut owes_return) = (vec![Vec::new()], Vec::new());
    let mut can_return = Vec::new();
    while let Some(state) = unexplored.pop_front() {
        let number = owes_return.len();
        owes_return.push(state.waiting_calls().any(|(rank, call)| !state.conflicts(rank, call)));
        for (rank, role) in roles.iter().enumerate() {
            for (lock, mode) in state.ranks[rank].held.into_iter().enumerate() {
                assert!(!mode.is_some_and(|mode| state.conflicts(rank, (lock, mode))));
            }
            for event in state.events(rank, role) {
                let is_timed = matches!(event, Event::Poll | Event::Retry(_));
                for expires in [false, true].into_iter().filter(|&expires| is_timed || !expires) {
                    let next = state.after(&roles, &locks, (rank, event), expires);
                    let has_returned = next.waiting_calls().count() < state.waiting_calls().count();
                    let found = *numbers.entry(next.fingerprint(&hashing)).or_insert_with(|| {
                        unexplored.push_back(next);
                        before.push(Vec::new());
                        before.len() - 1
                    });
                    if has_returned {
                        can_return.push(number);
                    } else if !matches!(event, Event::Call(..) | Event::Unlock(_)) {
                        before[found].push(number as u32);
                    }
                }
            }
        }
    }
    while let Some(number) = can_return.pop() {
        owes_return[number] = false;
        can_return
            .extend(std::mem::take(&mut before[number]).into_iter().map(|from| from as usize));
    }
    assert_eq!(owes_return.iter().filter(|&&owes| owes).count(), 0, "states are deadlocked");
    println!("{} states", numbers.len());
    numbers.len()
}

const ANY: &[(usize, LockMode)] = &[
    (0, LockMode::Shared),
    (1, LockMode::Shared),
    (0, LockMode::Exclusive),
    (1, LockMode::Exclusive),
    (WINDOW, LockMode::Shared),
];
const WRITES: &[(usize, LockMode)] = &[(0, LockMode::Exclusive), (1, LockMode::Exclusive)];
const READS: &[(usize, LockMode)] =
    &[(0, LockMode::Shared), (1, LockMode::Shared), (WINDOW, LockMode::Shared)];

fn role(maps: u8, calls: &'static [(usize, LockMode)]) -> Role {
    Role { maps, keeps: true, calls }
}

#[test]
fn ranks_of_one_host() {
    assert!(check([role(0b111, ANY); 3]) > 10_000);
}

#[test]
fn a_writer_on_another_host() {
    assert!(check([role(0b111, READS), role(0b111, READS), role(0b010, WRITES)]) > 10_000);
}

#[test]
fn a_reader_on_another_host() {
    assert!(check([role(0b111, WRITES), role(0b111, WRITES), role(0b010, READS)]) > 10_000);
}

#[test]
fn a_writer_on_another_host_without_a_progress_thread() {
    let writer = Role { keeps: false, ..role(0b010, WRITES) };
    assert!(check([role(0b111, READS), role(0b111, READS), writer]) > 10_000);
}
