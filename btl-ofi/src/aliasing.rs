//! Keeps the kernel's copies into sockets off a slow path of AMD's processors.
//!
//! There, `rep movsb` is several times slower if the destination lies just behind the source within a page. A socket's
//! buffer starts a page, with the provider's header of 16 bytes. So data that starts a page itself is slow to send.

const PAGE: u64 = 4096;
const HEADER: u64 = 16;

/// From this length on, the slow copy costs more than a second range.
const LONG: usize = 8 << 10;

/// How many of a read's first bytes should travel last. This processor stands in for the target's.
pub fn head_of_read(address: u64, len: usize) -> usize {
    if len >= LONG && address % PAGE < HEADER && is_affected() { 64 } else { 0 }
}

fn is_affected() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("ermsb");
    #[cfg(not(target_arch = "x86_64"))]
    false
}
