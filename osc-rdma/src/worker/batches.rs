//! The buffers in which endpoints gather records. An endpoint among many has one only while it has something
//! unsent, so that a peer costs no buffer for having been used.

/// So many endpoints keep their buffers, as long as no further one has needed any.
const FEW: usize = 4;

/// The most buffers of full size. Beyond those, a buffer grows with what it holds, and is then freed.
const POOLED: usize = 32;

const LEAST_LEN: usize = 256;

/// The buffers of one interface.
pub(super) struct Batches {
    full_len: usize,
    made: usize,
    spare: Vec<Box<[u8]>>,
}

impl Batches {
    pub(super) fn new(full_len: usize) -> Self {
        Self { full_len, made: 0, spare: Vec::new() }
    }

    /// Makes room for `more` bytes behind the `used` ones. Together they are within the full size.
    #[cold]
    #[inline(never)]
    pub(super) fn grow(&mut self, batch: &mut Box<[u8]>, used: usize, more: usize) {
        let mut larger = self.spare.pop().unwrap_or_else(|| {
            let len = match self.made {
                POOLED => (used + more).max(4 * used).max(LEAST_LEN).min(self.full_len),
                _ => self.full_len,
            };
            self.made = POOLED.min(self.made + 1);
            vec![0; len].into()
        });
        if used > 0 {
            larger[..used].copy_from_slice(&batch[..used]);
        }
        *batch = larger;
    }

    /// Takes back a buffer whose records have left.
    #[inline]
    pub(super) fn take_back(&mut self, batch: &mut Box<[u8]>) {
        if self.made > FEW {
            let batch = std::mem::take(batch);
            if batch.len() == self.full_len && self.spare.len() < POOLED {
                self.spare.push(batch);
            }
        }
    }
}
