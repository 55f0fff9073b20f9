//! Copies that are too large for the caches. Stores that pass them by need not read the destination first.

use std::{
    arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256},
    cell::RefCell,
    time::Instant,
};

use crate::race::Race;

/// A shorter copy may well stay in a cache, where the program would find it.
pub(crate) const LEAST_LEN: usize = 16 << 20;

const LINE: usize = 64;

thread_local! {
    static RACE: RefCell<Race> = const { RefCell::new(Race::new(true)) };
}

/// Copies by streaming stores or by `cached`, whichever has been faster.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`], with at least [`LEAST_LEN`] bytes.
pub(crate) unsafe fn copy(to: *mut u8, from: *const u8, len: usize, cached: impl FnOnce()) {
    if !is_x86_feature_detected!("avx") {
        return cached();
    }
    let began = Instant::now();
    match RACE.with_borrow(Race::picks_alternative) {
        // SAFETY: the caller's promise, and the processor has AVX.
        true => unsafe { stream(to, from, len) },
        false => cached(),
    }
    RACE.with_borrow_mut(|race| race.record(len, began.elapsed()));
}

#[target_feature(enable = "avx")]
unsafe fn stream(to: *mut u8, from: *const u8, len: usize) {
    let head = to.align_offset(LINE);
    let tail = len - (len - head) % LINE;
    // SAFETY: the three parts cover `len` bytes, and the stores of the second are aligned.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        for line in (head..tail).step_by(LINE) {
            let (to, from) = (to.add(line).cast::<__m256i>(), from.add(line).cast::<__m256i>());
            let vectors = [0, 1].map(|index| _mm256_loadu_si256(from.add(index)));
            (0..)
                .zip(vectors)
                .for_each(|(index, vector)| _mm256_stream_si256(to.add(index), vector));
        }
        // Streaming stores keep no order with later ones, such as that of a flag.
        _mm_sfence();
        to.add(tail).copy_from_nonoverlapping(from.add(tail), len - tail);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    #[test]
    fn every_byte_arrives_at_any_alignment_and_no_other() {
        assert!(is_x86_feature_detected!("avx"));
        let source: Vec<u8> = (0..1000).map(|index| (index % 251 + 1) as u8).collect();
        for (start, len) in (0..70).flat_map(|start| [(start, 64), (start, 777)]) {
            let mut copy = [0; 1000];
            // SAFETY: both have that many bytes from there.
            unsafe { super::stream(copy[start..].as_mut_ptr(), source[3..].as_ptr(), len) };
            assert_eq!(copy[start..][..len], source[3..][..len]);
            assert_eq!(copy.iter().filter(|&&byte| byte != 0).count(), len);
        }
    }
}
