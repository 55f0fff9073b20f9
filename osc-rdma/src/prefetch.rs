//! Starts a cache miss without waiting for it.

use std::arch::asm;

/// What the line is wanted for. A line to write is taken from the other cores at once.
#[derive(Clone, Copy)]
pub(crate) enum Intent {
    Read,
    Write,
}

/// Any address will do, mapped or not.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8, intent: Intent) {
    macro_rules! hint {
        ($instruction:literal) => {
            // SAFETY: a prefetch changes nothing that a program can see, and never faults.
            unsafe { asm!($instruction, in(reg) address, options(nostack, readonly, preserves_flags)) }
        };
    }
    #[cfg(target_arch = "x86_64")]
    match intent {
        Intent::Read => hint!("prefetcht0 [{}]"),
        Intent::Write => hint!("prefetchw [{}]"),
    }
    #[cfg(target_arch = "aarch64")]
    match intent {
        Intent::Read => hint!("prfm pldl1keep, [{}]"),
        Intent::Write => hint!("prfm pstl1keep, [{}]"),
    }
}
