//! One loop, compiled for each level of vector instructions.

use super::arithmetic::{Combine, Packed};

/// Combines `len` bytes of packed elements at the second address into those at the first.
pub(super) type Kernel = unsafe fn(*mut u8, *const u8, usize);

/// A set of vector instructions that this CPU has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Level(Instructions);

#[derive(Clone, Copy, Debug)]
enum Instructions {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// What every CPU of the architecture has: SSE2, or Neon.
    Portable,
}

impl Level {
    const PORTABLE: Self = Self(Instructions::Portable);

    /// Best first.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let optional = {
            use std::arch::is_x86_feature_detected as has;
            let avx512 = has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            [avx512.then_some(Instructions::Avx512), has!("avx2").then_some(Instructions::Avx2)]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let optional = [None];
        optional.into_iter().flatten().map(Self).chain([Self::PORTABLE])
    }

    pub(super) fn best() -> Self {
        Self::available().next().unwrap_or(Self::PORTABLE)
    }

    pub(super) fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => "avx2",
            Instructions::Portable => "portable",
        }
    }

    /// The kernel for `C` on `T` in this level's instructions.
    pub(super) fn vector<C: Combine<T>, T: Packed>(self) -> Kernel {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => avx512::<C, T>,
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => avx2::<C, T>,
            Instructions::Portable => portable::<C, T>,
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
unsafe fn avx512<C: Combine<T>, T: Packed>(target: *mut u8, origin: *const u8, len: usize) {
    // SAFETY: the contract of a kernel.
    unsafe { portable::<C, T>(target, origin, len) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn avx2<C: Combine<T>, T: Packed>(target: *mut u8, origin: *const u8, len: usize) {
    // SAFETY: the contract of a kernel.
    unsafe { portable::<C, T>(target, origin, len) }
}

/// The loop itself, which the compiler turns into vector code where `T` allows.
///
/// # Safety
/// As for [`Reduction::apply`](super::Reduction::apply).
#[inline(always)]
pub(super) unsafe fn portable<C: Combine<T>, T: Packed>(
    target: *mut u8,
    origin: *const u8,
    len: usize,
) {
    // SAFETY: every element lies within the `len` bytes of both sides.
    unsafe {
        // A lone element skips the loop's set-up.
        if len == T::SIZE {
            // On a neighbour's page, a load's first fault maps the fifteen around it too. A store's does not.
            target.read_volatile();
            return C::combine(T::read(target), T::read(origin)).write(target);
        }
        for index in 0..len / T::SIZE {
            let (target, origin) = (target.add(index * T::SIZE), origin.add(index * T::SIZE));
            C::combine(T::read(target), T::read(origin)).write(target);
        }
    }
}

/// The loop for a C array of pairs with padding, whose location is an `int`. The origin is another such
/// array, or packed. `len` counts packed bytes.
///
/// # Safety
/// As for a [`Kernel`], with those layouts. Padding is not touched.
pub(super) unsafe fn padded<C: Combine<(V, i32)>, V: Packed, const IS_ORIGIN_PADDED: bool>(
    target: *mut u8,
    origin: *const u8,
    len: usize,
) {
    let (size, location) = (V::SIZE + i32::SIZE, V::SIZE.next_multiple_of(i32::SIZE));
    let extent = size.next_power_of_two();
    let (origin_extent, origin_location) =
        if IS_ORIGIN_PADDED { (extent, location) } else { (size, V::SIZE) };
    for index in 0..len / size {
        // SAFETY: every field lies within its side's array.
        unsafe {
            let (target, origin) = (target.add(index * extent), origin.add(index * origin_extent));
            let old = (V::read(target), i32::read(target.add(location)));
            let new = C::combine(old, (V::read(origin), i32::read(origin.add(origin_location))));
            new.0.write(target);
            new.1.write(target.add(location));
        }
    }
}
