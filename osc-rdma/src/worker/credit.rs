//! Credit, which bounds the bytes that all peers together can have under way to a process.
//!
//! The receiver grants all of it, from one [`Budget`] for all its workers. A sender gets its [`Floor`] with
//! the receiver's address, for good. Among a few ranks that is all that the BTL can use. Among many it is
//! small, and a sender that runs out asks for a loan, which it gives back after a round trip without data.
//!
//! A loan only adds speed. Fragments are cut to fit the credit at hand, so nobody waits for another
//! sender's loan, and a request is answered at once with whatever is left.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::transfers::{THROTTLED_BYTES, THROTTLED_WINDOW};
use crate::wire::Record;

/// The credit that a fragment costs beyond its data, so that tiny ones are bounded too.
pub(crate) const FRAGMENT_COST: usize = 32;

/// The credit that a sender always has, in units that are also the least: two fragments of any element.
#[derive(Clone, Copy)]
pub(crate) struct Floor(pub(crate) u16);

impl Floor {
    const UNIT: usize = 256;

    fn bytes(self) -> usize {
        usize::from(self.0).max(1) * Self::UNIT
    }
}

/// What a process has left to grant.
pub(super) struct Budget {
    all_floors: usize,
    floors: AtomicUsize,
    loans: AtomicUsize,
}

impl Budget {
    /// A third of it is for loans.
    pub(super) fn new(bytes: usize) -> Self {
        let all_floors = bytes - bytes / 3;
        Self { all_floors, floors: all_floors.into(), loans: (bytes / 3).into() }
    }

    /// The floor for each of some `new` senders on an interface with `known` ones, who can use `most`.
    /// They get at most half of what is left, so that later ones get some too.
    pub(super) fn admit(&self, known: usize, new: usize, most: usize) -> Floor {
        let floor = |left: usize| {
            let share = (self.all_floors / (known + new).max(1)).min(left / new.max(1)) / 2;
            Floor((share / Floor::UNIT).min(most.div_ceil(Floor::UNIT)).min(u16::MAX.into()) as u16)
        };
        floor(take(&self.floors, |left| left.min(new * floor(left).bytes())))
    }

    /// Raises a `loan` towards what is `wanted`, as far as that leaves most of the rest to others.
    fn lend(&self, loan: usize, wanted: usize) -> usize {
        let more = |left: usize| wanted.min((left + loan) / 4).saturating_sub(loan);
        loan + more(take(&self.loans, more))
    }
}

/// Takes an amount that depends on what is left, and returns what was left before.
fn take(left: &AtomicUsize, amount: impl Fn(usize) -> usize) -> usize {
    let (Ok(before) | Err(before)) =
        left.fetch_update(Relaxed, Relaxed, |left| Some(left - amount(left)));
    before
}

/// The credit that a peer has given to this worker.
pub(crate) struct Credit {
    /// The floor, the loan on top of it, and the most that the BTL can use.
    floor: u32,
    loan: u32,
    most: u32,
    /// How many more bytes are to move with little under way, and the credit that may be used meanwhile.
    throttled: u32,
    limit: usize,
    /// Credit spent so far, the part of it that has been asked back, and the part that has come back.
    spent: u64,
    asked: u64,
    returned: u64,
    /// The requests without an answer, and whether they ask for a loan.
    requests: u32,
    wants_loan: bool,
}

impl Credit {
    pub(super) fn new(floor: Floor, most: usize) -> Self {
        let floor = floor.bytes().min(most);
        let (limit, floor, most) = (floor, floor as u32, most.try_into().unwrap_or(u32::MAX));
        let (loan, throttled, spent, asked, returned, requests, wants_loan) = Default::default();
        Self { floor, loan, most, throttled, limit, spent, asked, returned, requests, wants_loan }
    }

    fn fit_limit(&mut self) {
        let granted = (self.floor + self.loan) as usize;
        self.limit = if self.throttled > 0 { granted.min(THROTTLED_WINDOW) } else { granted };
    }

    /// Whether data queues on its way, because the link or the peer is slower than this sender.
    #[inline]
    pub(super) fn is_backed_up(&self) -> bool {
        self.requests > 1
    }

    pub(super) fn throttle(&mut self) {
        self.throttled = THROTTLED_BYTES;
        self.fit_limit();
    }

    /// The longest data of which two fragments can be under way.
    pub(super) fn max_fragment(&self) -> usize {
        self.limit / 2 - FRAGMENT_COST
    }

    #[inline]
    pub(super) fn covers(&self, cost: usize) -> bool {
        (self.spent - self.returned) as usize + cost <= self.limit
    }

    /// Returns whether it is time for a [`Self::request`], which is early, so that a stream never stops.
    #[inline]
    pub(super) fn spend(&mut self, cost: usize) -> bool {
        self.spent += cost as u64;
        (self.spent - self.asked) as usize >= self.limit / 4
    }

    /// Notes that it has run out, and returns whether that takes another [`Self::request`].
    #[inline]
    pub(super) fn run_out(&mut self) -> bool {
        let starts_to_want =
            !self.wants_loan && self.limit < self.most as usize && self.throttled == 0;
        self.wants_loan |= starts_to_want;
        starts_to_want || self.requests == 0
    }

    pub(super) fn request(&mut self) -> Record {
        (self.asked, self.requests) = (self.spent, self.requests + 1);
        let wanted = if self.wants_loan || self.has_loan() { self.most - self.floor } else { 0 };
        Record::CreditRequest { spent: self.spent, wanted }
    }

    /// Takes in an answer, and returns whether one was due.
    pub(super) fn handle_return(&mut self, spent: u64, loan: u32) -> bool {
        let is_due = self.requests > 0 && (self.returned..=self.asked).contains(&spent);
        if is_due {
            self.throttled = u64::from(self.throttled).saturating_sub(spent - self.returned) as u32;
            (self.returned, self.requests) = (spent, self.requests - 1);
            self.loan = loan.min(self.most - self.floor);
            self.fit_limit();
            self.wants_loan &= self.requests > 0;
        }
        is_due
    }

    #[inline]
    fn has_loan(&self) -> bool {
        self.loan > 0
    }

    /// Whether it has a loan that no further answer will remind it of.
    #[inline]
    pub(super) fn has_idle_loan(&self) -> bool {
        self.has_loan() && self.requests == 0
    }

    /// Gives up an idle loan if all that was spent has come back, and returns whether it has.
    pub(super) fn release(&mut self) -> bool {
        let is_unused = self.spent == self.returned;
        if is_unused {
            self.loan = 0;
            self.fit_limit();
        }
        is_unused
    }
}

/// What this worker has lent to a peer.
#[derive(Default)]
pub(super) struct Loan(usize);

impl Loan {
    /// The answer to a request.
    pub(super) fn answer(&mut self, budget: &Budget, spent: u64, wanted: u32) -> Record {
        if wanted as usize > self.0 {
            self.0 = budget.lend(self.0, wanted as usize);
        }
        Record::CreditReturn { spent, loan: self.0 as u32 }
    }

    pub(super) fn end(&mut self, budget: &Budget) {
        budget.loans.fetch_add(std::mem::take(&mut self.0), Relaxed);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const FLOORS: usize = 32 << 20;
    const LOANS: usize = 16 << 20;
    const MOST: usize = 2 << 20;

    #[test]
    fn a_few_senders_get_all_that_they_can_use() {
        assert_eq!(Budget::new(FLOORS + LOANS).admit(0, 8, MOST).bytes(), MOST);
    }

    #[test]
    fn floors_stay_within_the_budget_however_the_senders_come() {
        for at_once in [1, 2, 100, 16_384] {
            let (budget, senders) = (Budget::new(FLOORS + LOANS), (0..16_384).step_by(at_once));
            let floors = senders.map(|known| at_once * budget.admit(known, at_once, MOST).bytes());
            assert!(floors.sum::<usize>() <= FLOORS + 16_384 * Floor::UNIT);
        }
    }

    #[test]
    fn loans_stay_within_the_budget_and_come_back() {
        let (budget, mut loans) =
            (Budget::new(FLOORS + LOANS), [(); 100].map(|()| Loan::default()));
        for _ in 0..2 {
            loans.iter_mut().for_each(|loan| _ = loan.answer(&budget, 0, MOST as u32));
            assert_eq!(loans[0].0, MOST);
            assert!(loans.iter().map(|loan| loan.0).sum::<usize>() <= LOANS);
        }
        loans.iter_mut().for_each(|loan| loan.end(&budget));
        assert_eq!(budget.loans.into_inner(), LOANS);
    }
}
