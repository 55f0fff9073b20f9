//! What an endpoint knows of its RDMA: how much may be under way, and whether messages are faster.

use crate::race::Race;

/// How many steps an endpoint keeps under way. A message waits behind no more than those.
const MAX_STEPS: usize = 4;

/// Once a small operation has waited behind bulk data, so many bytes move with no more than the window under way.
pub(super) const THROTTLED_BYTES: u32 = 8 << 20;
pub(super) const THROTTLED_WINDOW: usize = 256 << 10;

/// Copies have a race from this size on, another from four times that, and so on.
const FIRST_RACED: usize = 8 << 10;
const RACES: usize = 7;

#[derive(Default)]
pub(crate) struct Transfers {
    /// The bytes under way.
    bytes: usize,
    /// How many more are to move in short steps.
    throttled: u32,
    /// For gets and for puts.
    races: Option<Box<[[Race; RACES]; 2]>>,
}

impl Transfers {
    fn step(&self, usual: usize) -> usize {
        if self.throttled > 0 { usual.min(THROTTLED_WINDOW / MAX_STEPS) } else { usual }
    }

    /// How much of an operation on `total` bytes one transfer should move, on a BTL with this step.
    pub(crate) fn piece(&self, usual_step: usize, total: usize) -> usize {
        let step = self.step(usual_step);
        // It would all be under way at once anyway, and TCP serves one read faster than several.
        if total <= MAX_STEPS * step { total } else { step }
    }

    pub(crate) fn has_room(&self, usual_step: usize, len: usize) -> bool {
        self.bytes + len <= len.max(MAX_STEPS * self.step(usual_step))
    }

    pub(crate) fn start(&mut self, len: usize) {
        self.bytes += len;
        self.throttled = (self.throttled as usize).saturating_sub(len) as u32;
    }

    pub(crate) fn end(&mut self, len: usize) {
        self.bytes -= len;
    }

    #[inline]
    pub(crate) fn are_under_way(&self) -> bool {
        self.bytes > 0
    }

    pub(super) fn throttle(&mut self) {
        self.throttled = THROTTLED_BYTES;
    }

    /// The race whose alternative is messages.
    pub(crate) fn race(&mut self, is_put: bool, len: usize) -> &mut Race {
        let races = self.races.get_or_insert_with(|| [[Race::new(false); _]; 2].into());
        let range = (len / FIRST_RACED).max(1).ilog2() as usize / 2;
        &mut races[usize::from(is_put)][range.min(RACES - 1)]
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn after_a_reply_has_waited_little_is_under_way_until_none_has_for_a_while() {
        const STEP: usize = 1 << 20;
        let mut transfers = Transfers::default();
        let mut fill = |is_throttled: bool| {
            if is_throttled {
                transfers.throttle();
            }
            let piece = transfers.piece(STEP, 64 * STEP);
            while transfers.has_room(STEP, piece) {
                transfers.start(piece);
            }
            std::mem::take(&mut transfers.bytes)
        };
        assert_eq!([false, true, false].map(&mut fill), [4 * STEP, STEP / 4, STEP / 4]);
        assert_eq!((0..32).map(|_| fill(false)).last(), Some(4 * STEP));
    }
}
