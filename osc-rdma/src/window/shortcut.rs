//! Shortcuts for the usual operation: consecutive elements, of the target's datatype and count on all sides.
//!
//! Each does what the general call would, if that needs no waiting and gives no error. Otherwise it does
//! nothing and returns false. With no failure to report and one shape to handle, the mapped path inlines
//! to its checks and its copy.

use std::ptr::null_mut;

use super::{
    Flavor, Target, Window,
    access::{comparable, with_pair},
};
use crate::{
    exchange::Outgoing,
    operation::{Action, Operand, Operation, Place},
    plan::Protocol,
    reduce::{Op, Reduction},
};

#[inline(always)]
fn outgoing(
    action: Action,
    origin: *const u8,
    result: *mut u8,
    offset: u64,
    len: usize,
) -> Outgoing<'static> {
    let operation = Operation {
        action,
        origin: Operand::Run(origin.cast_mut()),
        result: Operand::Run(result),
        len,
    };
    Outgoing { operation, place: Place { offset, shape: None }, notify: None }
}

/// # Safety
/// As for the general calls, with buffers of the target's datatype and count.
#[allow(clippy::missing_safety_doc)]
impl Window {
    /// Tries [`put`](Self::put).
    #[inline(always)]
    pub unsafe fn try_put(&self, origin: *const u8, target: Target<'_>) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.attempt(Action::Put, origin, null_mut(), target) }
    }

    /// Tries [`get`](Self::get).
    #[inline(always)]
    pub unsafe fn try_get(&self, result: *mut u8, target: Target<'_>) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.attempt(Action::Get, null_mut(), result, target) }
    }

    /// Tries [`accumulate`](Self::accumulate).
    #[inline(always)]
    pub unsafe fn try_accumulate(&self, origin: *const u8, target: Target<'_>, op: Op) -> bool {
        let Some(reduction) = Reduction::new(op, target.layout.element()) else { return false };
        // SAFETY: the caller's promise.
        unsafe { self.attempt(Action::Accumulate(reduction), origin, null_mut(), target) }
    }

    /// Tries [`get_accumulate`](Self::get_accumulate).
    #[inline(always)]
    pub unsafe fn try_get_accumulate(
        &self,
        origin: *const u8,
        result: *mut u8,
        target: Target<'_>,
        op: Op,
    ) -> bool {
        let Some(reduction) = Reduction::new(op, target.layout.element()) else { return false };
        // SAFETY: the caller's promise.
        unsafe { self.attempt(Action::GetAccumulate(reduction), origin, result, target) }
    }

    /// Tries [`compare_and_swap`](Self::compare_and_swap).
    #[inline(always)]
    pub unsafe fn try_compare_and_swap(
        &self,
        origin: *const u8,
        compare: *const u8,
        result: *mut u8,
        target: Target<'_>,
    ) -> bool {
        let element =
            target.layout.run_len(target.count).and_then(|len| comparable(target.layout, len));
        let Some(element) = element else { return false };
        // SAFETY: all three pointers are to one element.
        unsafe {
            with_pair(
                origin,
                compare,
                element.size(),
                #[inline(always)]
                |pair| self.attempt(Action::CompareSwap(element), pair, result, target),
            )
        }
    }

    #[inline(always)]
    unsafe fn attempt(
        &self,
        action: Action,
        origin: *const u8,
        result: *mut u8,
        target: Target<'_>,
    ) -> bool {
        let Target { rank, displacement, count, layout } = target;
        let (Some(peer), Some(len)) = (self.roster.peers.get(rank), layout.run_len(count)) else {
            return false;
        };
        let Some(offset) = (displacement as u64).checked_mul(peer.disp_unit.into()) else {
            return false;
        };
        let is_inside = offset.checked_add(len as u64).is_some_and(|end| end <= peer.size);
        // The owner of a dynamic window does the checking.
        if !((is_inside || self.flavor == Flavor::Dynamic) && self.epochs.admit(peer)) {
            return false;
        }
        let outgoing = outgoing(action, origin, result, offset, len);
        // SAFETY: the range is checked, and the caller vouches for `len` bytes of each operand.
        unsafe {
            if let Some(mapping) = peer.mapping()
                && self.plan(peer, outgoing) == Protocol::Mapped
            {
                self.in_place(mapping, outgoing);
                return true;
            }
            self.send_run(rank, offset, len, origin, result, action)
        }
    }

    /// Not inlined, so that the mapped path has the registers to itself.
    #[inline(never)]
    unsafe fn send_run(
        &self,
        rank: usize,
        offset: u64,
        len: usize,
        origin: *const u8,
        result: *mut u8,
        action: Action,
    ) -> bool {
        let outgoing = outgoing(action, origin, result, offset, len);
        let peer = &self.roster.peers[rank];
        // SAFETY: the caller's promise.
        self.plan(peer, outgoing) == Protocol::Messages
            && unsafe { self.send_at_once(rank, peer, outgoing) }
    }
}
