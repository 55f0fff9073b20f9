//! For how long a neighbour counts as away, once its progress thread had to be woken.
//!
//! A rank that polls between naps never looks away, and only another message can show that it still naps.

/// So many short copies by the kernel cost as much as waking it once.
const FEWEST_COPIES: u16 = 16;
const MOST_COPIES: u16 = 512;

#[derive(Default)]
pub(crate) struct Silence {
    /// The copies since it was woken, and for how many it counts as away.
    copies: u16,
    term: u16,
}

impl Silence {
    /// Each time that the first message after a term has to wake it again, the next term is twice as long.
    pub fn note_wake_up(&mut self) {
        self.term = match self.copies.checked_sub(self.term) {
            None => self.term,
            Some(..=1) => (2 * self.term).clamp(FEWEST_COPIES, MOST_COPIES),
            Some(_) => FEWEST_COPIES,
        };
        self.copies = 0;
    }

    /// Counts a copy, and returns whether the neighbour counts as away for it.
    pub fn count_copy(&mut self) -> bool {
        self.copies = self.copies.saturating_add(1);
        self.copies <= self.term
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn terms_grow_while_every_message_needs_a_wake_up() {
        let mut silence = Silence::default();
        assert!(!silence.count_copy());
        let mut term = |answered: usize| {
            (0..answered).for_each(|_| assert!(!silence.count_copy()));
            silence.note_wake_up();
            (0..).take_while(|_| silence.count_copy()).count()
        };
        assert_eq!([0; 7].map(&mut term), [16, 32, 64, 128, 256, 512, 512]);
        assert_eq!(term(1), 16);
    }
}
